//! The standard archive.

use std::io::{self, Read, Write};

use super::{BundleCodec, Member};

/// A tar file of regular files in one Zstandard frame with a checksum, which `tar --zstd` also reads.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct TarZstd;

impl TarZstd {
    /// The codec. It has no settings.
    pub fn new() -> Self {
        Self
    }
}

impl BundleCodec for TarZstd {
    fn encode(&self, members: &mut dyn Iterator<Item = io::Result<Member<'_>>>, out: &mut dyn Write) -> io::Result<()> {
        let mut encoder = zstd::Encoder::new(out, zstd::DEFAULT_COMPRESSION_LEVEL)?;
        encoder.include_checksum(true)?;
        let mut builder = tar::Builder::new(encoder);
        for member in members {
            let member = member?;
            let mut header = tar::Header::new_gnu();
            // Which paths are safe is judged on the way in, and for every codec alike.
            let name = header.as_old_mut().name.get_mut(..member.path.len());
            name.ok_or_else(|| io::Error::other("a path is too long"))?.copy_from_slice(member.path.as_bytes());
            header.set_entry_type(tar::EntryType::Regular);
            header.set_size(member.bytes);
            header.set_mode(0o600);
            header.set_uid(0);
            header.set_gid(0);
            header.set_cksum();
            builder.append(&header, member.contents)?;
        }
        builder.into_inner()?.finish().map(drop)
    }

    fn decode(&self, archive: &mut dyn Read, visit: &mut dyn FnMut(Member<'_>) -> io::Result<()>) -> io::Result<()> {
        const PADDING: u64 = 1 << 20;
        let mut archive = tar::Archive::new(zstd::Decoder::new(archive)?);
        // Raw, because extension headers would be read into memory whatever their size.
        for entry in archive.entries()?.raw(true) {
            let entry = entry?;
            let path = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
            if !entry.header().entry_type().is_file() {
                return Err(io::Error::other(format!("{path} is not a regular file")));
            }
            visit(Member::new(path, entry.size(), entry))?;
        }
        // The checksum comes after the padding.
        if io::copy(&mut archive.into_inner().take(PADDING), &mut io::sink())? == PADDING {
            return Err(io::Error::other("it goes on after its end"));
        }
        Ok(())
    }
}
