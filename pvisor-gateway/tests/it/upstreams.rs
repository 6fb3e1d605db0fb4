//! The upstreams that ship, and the conformance checks.

use std::sync::Arc;

use bundle::transcript::{Message, Part, Role};
use hyper_util::rt::TokioIo;
use pvisor_gateway::{
    Api, Body, BoxError, Call, Error, Gateway, HttpUpstream, Scripted, Upstream, async_trait, conformance,
    tower_service::Service,
};
use tokio::{io::AsyncWriteExt, join, net::TcpListener};

use crate::harness::*;

#[tokio::test]
async fn both_upstreams_conform_in_every_api() {
    let provider = Gateway::new(always("Hello there."));
    let server = provider.listen().await.unwrap();
    let http = HttpUpstream::new(&server.url()).unwrap().key(provider.token());
    for api in APIS {
        conformance::upstream(&always("Hello there."), api, "m").await;
        conformance::upstream(&http, api, "m").await;
    }
}

/// Never streams.
struct Whole(Scripted);

#[async_trait]
impl Upstream for Whole {
    async fn send(&self, mut call: Call) -> Result<http::Response<Body>, BoxError> {
        call.stream = false;
        self.0.send(call).await
    }
}

#[tokio::test]
#[should_panic = "the upstream fails at a streamed reply"]
async fn an_upstream_that_does_not_stream_does_not_conform() {
    let boxed: Box<dyn Upstream> = Box::new(Whole(always("x")));
    conformance::upstream(&boxed, Api::Chat, "m").await;
}

#[tokio::test]
async fn a_script_sees_the_history_and_ends_in_an_error() {
    let history = [
        Message::text(Role::System, "Be brief."),
        Message::new(Role::Assistant, vec![Part::tool_call("c", "f", "{}")]),
        Message::new(Role::Tool, vec![Part::tool_result("c", "42")]),
    ];
    let expected = history.clone();
    let script = Scripted::from_fn(move |seen| (seen == expected).then(|| Message::text(Role::Assistant, "Yes")));
    let gateway = Gateway::new(script.clone());
    assert_eq!(gateway.chat("m", &history, &[]).await.unwrap().message.plain_text(), "Yes");
    assert!(matches!(gateway.chat("m", &[], &[]).await, Err(Error::Status { status: 400, .. })));
    assert_eq!(script.replies_given(), 1);
}

#[tokio::test]
async fn the_url_may_have_a_prefix_and_a_version() {
    let provider = Provider::new().await;
    let at = |path: &str| HttpUpstream::new(&(provider.url() + path)).unwrap();
    for (upstream, expected) in [
        (at("/"), "POST /v1/chat/completions "),
        (at("/v1/"), "POST /v1/chat/completions "),
        (at("/api/v1"), "POST /api/v1/chat/completions "),
        (at("/v1beta/openai/"), "POST /v1beta/openai/chat/completions "),
        (at("/api/paas/v4"), "POST /api/paas/v4/chat/completions "),
        (at("/v2x/vllm"), "POST /v2x/vllm/v1/chat/completions "),
        (at("/bare").unversioned(), "POST /bare/chat/completions "),
        (at("").key(" k\n").key_header("api-key").unwrap(), "\napi-key: k\r"),
        (at("").header("openai-project", "p").unwrap(), "\nopenai-project: p\r"),
    ] {
        let (gateway, body) = (Gateway::new(upstream), hi());
        let (_, asked) = join!(gateway.post(CHAT, &body), provider.answer("{}"));
        assert!(asked.head.contains(expected) && !asked.head.contains("authorization"), "{}", asked.head);
    }
}

#[tokio::test]
async fn a_connection_is_used_again_until_the_provider_closes_it() {
    let (rig, provider) = Rig::steered(Gateway::builder()).await;
    let replies = ["content-length: 2\r\n\r\n{}", "transfer-encoding: chunked\r\n\r\n2\r\n{}\r\n0\r\n\r\n"];
    let mut kept = None;
    for reply in replies.iter().cycle().take(4) {
        let (answer, ()) = join!(rig.post(CHAT, hi()), async {
            let mut asked =
                if let Some(socket) = kept.take() { Asked::read(socket).await } else { provider.next().await };
            asked.write(format!("HTTP/1.1 200 OK\r\n{reply}")).await;
            kept = Some(asked.socket);
        });
        assert_eq!(answer.text, "{}");
    }
    kept.unwrap().shutdown().await.unwrap();
    assert_eq!(join!(rig.post(CHAT, hi()), provider.answer("{}")).0.status, 200);
}

#[tokio::test]
async fn a_close_that_crosses_the_next_request_does_not_fail_it() {
    let (rig, provider) = Rig::steered(Gateway::builder()).await;
    let (_, first) = join!(rig.post(CHAT, hi()), async {
        let mut asked = provider.next().await;
        asked.write("HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\n{}").await;
        asked
    });
    let (answer, _) = join!(rig.post(CHAT, hi()), async {
        soon(first.socket.readable()).await.unwrap();
        drop(first);
        provider.answer("{}").await
    });
    assert_eq!(answer.status, 200);
}

#[tokio::test]
async fn https_is_spoken_to_a_trusted_server_only() {
    let identity = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    #[allow(deprecated, reason = "it is the provider that the library uses")]
    let settings = rustls::ServerConfig::builder_with_provider(Arc::new(rustls::crypto::ring::default_provider()));
    let key = identity.signing_key.serialize_der().try_into().unwrap();
    let settings = settings.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
    let acceptor = tokio_rustls::TlsAcceptor::from(Arc::new(
        settings.with_single_cert(vec![identity.cert.der().clone()], key).unwrap(),
    ));
    let (listener, provider) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), Gateway::new(always("Over TLS")));
    let upstream =
        HttpUpstream::new(&format!("https://{}", listener.local_addr().unwrap())).unwrap().key(provider.token());
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            let provider = provider.clone();
            let service = hyper::service::service_fn(move |request| provider.clone().call(request));
            if let Ok(socket) = acceptor.accept(socket).await {
                tokio::spawn(
                    hyper::server::conn::http1::Builder::new().serve_connection(TokioIo::new(socket), service),
                );
            }
        }
    });
    let error = Gateway::new(upstream.clone()).chat("m", &[], &[]).await.unwrap_err();
    assert!(error.to_string().contains("certificate"), "{error}");
    let trusting = upstream.trust(identity.cert.pem().as_bytes()).unwrap();
    conformance::upstream(&trusting, Api::Chat, "m").await;
}
