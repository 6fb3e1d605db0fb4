//! A DNS query, and the reply to it.

use std::net::IpAddr;

use hickory_proto::{
    op::{Message, MessageType, OpCode, ResponseCode},
    rr::{DNSClass, RData, Record, RecordType},
};

/// Short, since a name that is denied now may be allowed soon.
const TTL_SECONDS: u32 = 5;

/// The reply to `query`, unless that is no query. `look_up` gives a name's addresses, or `None` if there is no such name.
pub(crate) fn reply(query: &[u8], look_up: impl FnOnce(&str) -> Option<Vec<IpAddr>>) -> Option<Vec<u8>> {
    let query = Message::from_vec(query).ok().filter(|query| query.metadata.message_type == MessageType::Query)?;
    let mut reply = Message::response(query.metadata.id, query.metadata.op_code);
    reply.metadata.recursion_desired = query.metadata.recursion_desired;
    reply.metadata.recursion_available = true;
    reply.metadata.response_code = match (query.metadata.op_code, &query.queries[..]) {
        (OpCode::Query, [question]) => {
            reply.add_query(question.clone());
            let addresses =
                (question.query_class == DNSClass::IN).then(|| look_up(&question.name.to_ascii())).flatten();
            for address in addresses.iter().flatten() {
                let data = match (*address, question.query_type) {
                    (IpAddr::V4(address), RecordType::A) => RData::A(address.into()),
                    (IpAddr::V6(address), RecordType::AAAA) => RData::AAAA(address.into()),
                    _ => continue,
                };
                reply.add_answer(Record::from_rdata(question.name.clone(), TTL_SECONDS, data));
            }
            if addresses.is_some() { ResponseCode::NoError } else { ResponseCode::NXDomain }
        }
        (OpCode::Query, _) => ResponseCode::FormErr,
        _ => ResponseCode::NotImp,
    };
    reply.to_vec().ok()
}
