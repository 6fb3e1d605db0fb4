//! Reads commits and trees from a repository as the Attempt left it: loose or packed, staged or the host's.

use std::{
    collections::BTreeSet,
    fs::File,
    io::{self, Read},
    os::unix::fs::FileExt,
};

use flate2::read::ZlibDecoder;

use crate::{Result, contents::TEXT_LIMIT, path::Key, review::Sources};

/// The largest pack of the Attempt's that is read, and the most that all of them may hold in memory.
const STAGED_PACKS: u64 = 512 << 20;
/// How much is unpacked for one review, since a small object can stand for a huge one.
const UNPACKED: u64 = 2 << 30;
/// Git makes no longer chain of deltas.
const LONGEST_CHAIN: usize = 4096;

/// An object's name: 20 bytes or 32.
pub(super) type Id = Vec<u8>;

pub(super) fn parse_id(hex: &[u8]) -> Option<Id> {
    let digit = |digit: u8| char::from(digit).to_digit(16).map(|digit| digit as u8);
    let pairs = matches!(hex.len(), 40 | 64).then(|| hex.chunks(2))?;
    pairs.map(|pair| Some(digit(pair[0])? << 4 | digit(pair[1])?)).collect()
}

pub(crate) fn hex(id: &[u8]) -> String {
    id.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// The kinds of object that are read, with their numbers in a pack.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Commit = 1,
    Tree = 2,
    Tag = 4,
}

enum Data {
    Host(File),
    Staged(Vec<u8>),
}

/// A place in a file.
struct Cursor<'a>(&'a Data, u64);

impl Read for Cursor<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = match self.0 {
            Data::Host(file) => file.read_at(buffer, self.1)?,
            Data::Staged(bytes) => bytes.get(self.1 as usize..).unwrap_or_default().read(buffer)?,
        };
        self.1 += read as u64;
        Ok(read)
    }
}

impl Cursor<'_> {
    fn piece(&mut self, length: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; length];
        self.read_exact(&mut bytes).ok().map(|()| bytes)
    }

    fn number(&mut self, length: usize) -> Option<u64> {
        Some(self.piece(length)?.iter().fold(0, |number, &byte| number << 8 | u64::from(byte)))
    }
}

struct Pack {
    index: Data,
    data: Data,
}

impl Pack {
    /// Where an object starts, by an index of version 2.
    fn offset(&self, id: &[u8]) -> Option<u64> {
        const NAMES: u64 = 8 + 256 * 4;
        let number = |at, length| Cursor(&self.index, at).number(length);
        let up_to = |first: u8| number(8 + 4 * u64::from(first), 4);
        number(0, 8).filter(|&head| head == 0xff74_4f63_0000_0002)?;
        let (count, width) = (up_to(255)?, id.len() as u64);
        let (mut low, mut high) = (id[0].checked_sub(1).map_or(Some(0), up_to)?, up_to(id[0])?);
        while low < high {
            let middle = low.midpoint(high);
            match Cursor(&self.index, NAMES + middle * width).piece(id.len())?[..].cmp(id) {
                std::cmp::Ordering::Less => low = middle + 1,
                std::cmp::Ordering::Greater => high = middle,
                std::cmp::Ordering::Equal => {
                    let offsets = NAMES + count * (width + 4);
                    let offset = number(offsets + middle * 4, 4)?;
                    return offset
                        .checked_sub(1 << 31)
                        .map_or(Some(offset), |at| number(offsets + count * 4 + at * 8, 8));
                }
            }
        }
        None
    }

    fn object(&self, id: &[u8], wanted: Kind, budget: &mut u64) -> Option<Vec<u8>> {
        const OFFSET_DELTA: u64 = 6;
        const NAME_DELTA: u64 = 7;
        let (mut offset, mut deltas, mut held) = (self.offset(id)?, Vec::<Vec<u8>>::new(), 0);
        while deltas.len() <= LONGEST_CHAIN && held <= 4 * TEXT_LIMIT {
            let mut cursor = Cursor(&self.data, offset);
            // The kind is in the first byte of the size, which the stream itself tells too.
            let head = cursor.piece(10)?;
            cursor.1 = offset + 1 + head.iter().position(|byte| byte & 0x80 == 0)? as u64;
            match u64::from(head[0] >> 4 & 7) {
                OFFSET_DELTA => {
                    let distance = Cursor(&self.data, cursor.1).piece(10)?;
                    let mut rest = &distance[..];
                    offset = offset.checked_sub(super::index::varint(&mut rest)? as u64)?;
                    cursor.1 += (distance.len() - rest.len()) as u64;
                }
                NAME_DELTA => offset = self.offset(&cursor.piece(id.len())?)?,
                kind if kind == wanted as u64 => {
                    let base = inflate(cursor, budget)?;
                    return deltas.iter().rev().try_fold(base, |base, delta| patch(&base, delta, budget));
                }
                _ => return None,
            }
            deltas.push(inflate(cursor, budget)?);
            held += deltas.last()?.len() as u64;
        }
        None
    }
}

fn inflate(source: impl Read, budget: &mut u64) -> Option<Vec<u8>> {
    let (mut bytes, most) = (Vec::new(), TEXT_LIMIT.min(*budget));
    let read = ZlibDecoder::new_with_buf(source, vec![0; 4096]).take(most).read_to_end(&mut bytes);
    // Even an empty object costs a look.
    *budget = budget.saturating_sub(bytes.len() as u64 + 1024);
    read.is_ok_and(|length| (length as u64) < most).then_some(bytes)
}

/// A delta is two sizes, and then orders to copy from the base or to insert.
fn patch(base: &[u8], mut delta: &[u8], budget: &mut u64) -> Option<Vec<u8>> {
    for _ in 0..2 {
        while delta.split_off_first()? & 0x80 != 0 {}
    }
    let mut result = Vec::new();
    while let Some(&order) = delta.split_off_first() {
        let piece = if order & 0x80 == 0 {
            delta.split_off(..usize::from(order))?
        } else {
            let mut fields = 0;
            for bit in (0..7).filter(|bit| order >> bit & 1 != 0) {
                fields |= u64::from(*delta.split_off_first()?) << (8 * bit);
            }
            let length = Some(fields >> 32).filter(|&length| length > 0).unwrap_or(1 << 16);
            base.get(fields as u32 as usize..)?.get(..length as usize)?
        };
        *budget = budget.checked_sub(piece.len() as u64).filter(|_| (result.len() as u64) < TEXT_LIMIT)?;
        result.extend(piece);
    }
    Some(result)
}

/// The objects of one git folder.
pub(super) struct Objects {
    folder: Key,
    packs: Vec<Pack>,
    budget: u64,
}

impl Objects {
    pub(super) fn open(git_folder: &Key, sources: &mut Sources<'_>) -> Result<Self> {
        let folder = git_folder.join("objects");
        let (packed, mut room) = (folder.join("pack"), STAGED_PACKS);
        let on_host = sources.hosts[packed.root].as_mut().and_then(|host| host.list(&packed.path).ok());
        let staged = sources.stage.state.changes.range(packed.clone()..).map(|(key, _)| key);
        let mut keys: BTreeSet<Key> = staged.take_while(|key| key.is_within(&packed)).cloned().collect();
        keys.extend(on_host.into_iter().flatten().map(|name| packed.join(name)));
        let mut packs = Vec::new();
        for key in keys.iter().filter(|key| key.path.bytes().ends_with(b".idx")) {
            let pack = packed.join(std::path::Path::new(key.path.name()).with_extension("pack"));
            if let (Some(index), Some(data)) = (data(key, &mut room, sources)?, data(&pack, &mut room, sources)?) {
                packs.push(Pack { index, data });
            }
        }
        Ok(Self { folder, packs, budget: UNPACKED })
    }

    fn loose(&self, id: &[u8]) -> Key {
        self.folder.join(hex(&id[..1])).join(hex(&id[1..]))
    }

    /// Whether the Attempt has it and the host has not.
    pub(super) fn is_new(&self, id: &[u8], sources: &mut Sources<'_>) -> bool {
        let key = self.loose(id);
        let is_packed = |staged| {
            self.packs.iter().any(|pack| matches!(pack.data, Data::Staged(_)) == staged && pack.offset(id).is_some())
        };
        let is_loose = sources.stage.state.changes.get(&key).is_some_and(|staged| staged.node.is_some());
        let host = sources.hosts[key.root].as_mut();
        (is_loose || is_packed(true))
            && !is_packed(false)
            && host.is_none_or(|host| !matches!(host.stat(&key.path), Ok(Some(_))))
    }

    /// `None` if it is missing, damaged, too large or of another kind.
    pub(super) fn read(&mut self, id: &[u8], kind: Kind, sources: &mut Sources<'_>) -> Result<Option<Vec<u8>>> {
        if self.budget == 0 {
            return Ok(None);
        }
        if let Some(object) = self.packs.iter().find_map(|pack| pack.object(id, kind, &mut self.budget)) {
            return Ok(Some(object));
        }
        let file = data(&self.loose(id), &mut { TEXT_LIMIT }, sources)?;
        Ok(file.and_then(|file| loose_object(&file, kind, &mut self.budget)))
    }
}

fn loose_object(file: &Data, kind: Kind, budget: &mut u64) -> Option<Vec<u8>> {
    let name: &[u8] = match kind {
        Kind::Commit => b"commit ",
        Kind::Tree => b"tree ",
        Kind::Tag => b"tag ",
    };
    let mut object = inflate(Cursor(file, 0), budget).filter(|it| it.starts_with(name))?;
    Some(object.split_off(object.iter().position(|&byte| byte == 0)? + 1))
}

/// The objects of a git folder of the host, before there is a stage.
pub(super) struct HostObjects {
    folder: std::path::PathBuf,
    packs: Vec<Pack>,
    budget: u64,
}

impl HostObjects {
    pub(super) fn open(git_folder: &std::path::Path) -> Self {
        let folder = git_folder.join("objects");
        let files = std::fs::read_dir(folder.join("pack")).into_iter().flatten().flatten().map(|entry| entry.path());
        let indexes = files.filter(|file| file.extension().is_some_and(|extension| extension == "idx"));
        let packs = indexes
            .filter_map(|it| Some(Pack { index: host_data(&it)?, data: host_data(&it.with_extension("pack"))? }));
        Self { packs: packs.collect(), folder, budget: UNPACKED }
    }

    fn loose(&self, id: &[u8]) -> Option<Data> {
        host_data(&self.folder.join(hex(&id[..1])).join(hex(&id[1..])))
    }

    pub(super) fn has(&self, id: &[u8]) -> bool {
        self.packs.iter().any(|pack| pack.offset(id).is_some()) || self.loose(id).is_some()
    }

    pub(super) fn read(&mut self, id: &[u8], kind: Kind) -> Option<Vec<u8>> {
        let packed = self.packs.iter().find_map(|pack| pack.object(id, kind, &mut self.budget));
        packed.or_else(|| loose_object(&self.loose(id)?, kind, &mut self.budget))
    }
}

fn host_data(file: &std::path::Path) -> Option<Data> {
    file.is_file().then(|| File::open(file).ok()).flatten().map(Data::Host)
}

/// The host's file comes first, since an apply leaves an object that the host has.
fn data(key: &Key, room: &mut u64, sources: &mut Sources<'_>) -> Result<Option<Data>> {
    if let Some(file) = sources.hosts[key.root].as_mut().and_then(|host| host.open_file(&key.path).ok()?) {
        return Ok(Some(Data::Host(file)));
    }
    let staged = sources.stage.state.changes.get(key).and_then(|staged| staged.node.as_ref());
    let bytes = sources.read(key, staged, *room)?;
    *room = room.saturating_sub(bytes.as_ref().map_or(0, |bytes| bytes.len() as u64));
    Ok(bytes.map(Data::Staged))
}
