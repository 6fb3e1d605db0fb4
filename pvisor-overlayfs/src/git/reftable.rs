//! Reads the refs and HEAD's reflog from git's reftable files, of version 1 (SHA-1) and 2 (any hash).

use std::{collections::BTreeMap, io::Read};

use flate2::bufread::ZlibDecoder;

use super::{index::varint, objects::hex};

/// The file that names a stack's tables, oldest first.
pub(super) const LIST: &str = "tables.list";
/// The largest table that is read, and the most that a stack's names and logs may unpack to.
pub(super) const LIMIT: u64 = 256 << 20;

/// What some tables say, where a later one overrides an earlier one.
pub(super) struct Stack {
    /// Each ref with the object or the ref that it names.
    pub(super) refs: BTreeMap<String, String>,
    /// HEAD's reflog by update index, in lines as a reflog file has them, without the author.
    log: BTreeMap<u64, String>,
    budget: usize,
}

fn number(bytes: &[u8]) -> usize {
    bytes.iter().fold(0, |number, &byte| number << 8 | usize::from(byte))
}

fn counted<'a>(rest: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = varint(rest)?;
    rest.split_off(..length)
}

impl Stack {
    pub(super) fn new() -> Self {
        Self { refs: BTreeMap::new(), log: BTreeMap::new(), budget: LIMIT as usize }
    }

    pub(super) fn head_log(&self) -> String {
        self.log.values().map(String::as_str).collect()
    }

    /// Lays a table over the earlier ones. `None` if it is damaged, or of a version that is not known.
    pub(super) fn add(&mut self, table: &[u8]) -> Option<()> {
        let (header, hash) = match (table.strip_prefix(b"REFT")?.first()?, table.get(24..28)?) {
            (1, _) => (24, 20),
            (2, b"sha1") => (28, 20),
            (2, b"s256") => (28, 32),
            _ => return None,
        };
        // The footer is the header again, five positions and a checksum.
        let (body, footer) = table.split_at_checked(table.len().checked_sub(header + 44)?)?;
        let (checked, sum) = footer.split_last_chunk()?;
        let mut crc = flate2::Crc::new();
        crc.update(checked);
        if crc.sum() != u32::from_be_bytes(*sum) || !checked.starts_with(body.get(..header)?) {
            return None;
        }
        // The first block's length counts the header.
        let (mut start, mut at) = (0, header);
        while body.get(at) == Some(&b'r') {
            let end = start + number(body.get(at + 1..at + 4)?);
            self.block(body.get(at + 4..end)?, hash, Self::reference)?;
            start = end + body[end..].iter().take_while(|&&byte| byte == 0).count();
            at = start;
        }
        if let position @ 1.. = number(&checked[header + 24..header + 32]) {
            (start, at) = (position, position);
        }
        while body.get(at) == Some(&b'g') {
            let length = number(body.get(at + 1..at + 4)?).checked_sub(at + 4 - start)?;
            let (mut rest, mut records) = (&body[at + 4..], Vec::new());
            self.budget = self.budget.checked_sub(length)?;
            let read = ZlibDecoder::new(&mut rest).take(length as u64 + 1).read_to_end(&mut records);
            read.ok().filter(|&read| read == length)?;
            self.block(&records, hash, Self::log_entry)?;
            start = body.len() - rest.len();
            at = start;
        }
        matches!(body.get(at), None | Some(b'i' | b'o')).then_some(())
    }

    /// Gives each record's key, type and value to `read`. A key is stored as how it differs from the one before.
    fn block(
        &mut self,
        block: &[u8],
        hash: usize,
        read: impl Fn(&mut Self, &[u8], usize, &mut &[u8], usize) -> Option<()>,
    ) -> Option<()> {
        let (rest, restarts) = block.split_last_chunk::<2>()?;
        let (mut rest, mut key) = (&rest[..rest.len().checked_sub(3 * number(restarts))?], Vec::new());
        while !rest.is_empty() {
            key.truncate(varint(&mut rest).filter(|&kept| kept <= key.len())?);
            let length_and_type = varint(&mut rest)?;
            key.extend(rest.split_off(..length_and_type >> 3)?);
            self.budget = self.budget.checked_sub(key.len() + 64)?;
            read(self, &key, length_and_type & 7, &mut rest, hash)?;
        }
        Some(())
    }

    fn reference(&mut self, name: &[u8], kind: usize, rest: &mut &[u8], hash: usize) -> Option<()> {
        let (name, _update_index) = (String::from_utf8_lossy(name).into_owned(), varint(rest)?);
        match kind {
            0 => self.refs.remove(&name),
            // The second object of a tag is the one that it leads to.
            1 | 2 => self.refs.insert(name, hex(&rest.split_off(..kind * hash)?[..hash])),
            3 => self.refs.insert(name, String::from_utf8_lossy(counted(rest)?).into()),
            _ => return None,
        };
        Some(())
    }

    fn log_entry(&mut self, key: &[u8], kind: usize, rest: &mut &[u8], hash: usize) -> Option<()> {
        let line = match kind {
            0 => None,
            1 => {
                let (old, new) = rest.split_off(..2 * hash)?.split_at(hash);
                let (_name, _email, time, _zone) =
                    (counted(rest)?, counted(rest)?, varint(rest)?, rest.split_off(..2)?);
                let message = String::from_utf8_lossy(counted(rest)?).trim_end().replace('\n', " ");
                Some(format!("{} {} {time}\t{message}\n", hex(old), hex(new)))
            }
            _ => return None,
        };
        if let (b"HEAD\0", reversed) = key.split_last_chunk()? {
            let index = !u64::from_be_bytes(*reversed);
            match line {
                Some(line) => self.log.insert(index, line),
                None => self.log.remove(&index),
            };
        }
        Some(())
    }
}
