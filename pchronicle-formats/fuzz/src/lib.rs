//! What every reader's fuzz target checks.

use pchronicle_formats::pchronicle_core::format::{ReadLimits, ReadOptions};
use pchronicle_formats::pchronicle_core::model::{LinkedRun, resolve};

/// Values that trouble readers.
const VALUES: [&str; 14] = [
    "null",
    "true",
    "0",
    "-1",
    "9223372036854775807",
    "1e999",
    "\"\"",
    "\" \"",
    "\"user\"",
    "\"1/2/2026\"",
    "[]",
    "[{}]",
    "{}",
    "[{\"type\":\"image\"}]",
];

/// Reads the bytes as they are, then as edits to a sound file, which reach deeper than random bytes do.
pub fn reader(format: &str, fixture: &str, data: &[u8]) {
    check(format, data);
    let mut text = fixture.to_owned();
    for &[high, low, choice] in data.as_chunks::<3>().0.iter().take(8) {
        let colons: Vec<_> = text.match_indices("\":").map(|(at, _)| at + 2).collect();
        let at = colons[usize::from(u16::from_be_bytes([high, low])) % colons.len()];
        text.insert_str(at, &format!("{},\"was{choice}\":", VALUES[usize::from(choice) % VALUES.len()]));
    }
    check(format, text.as_bytes());
}

/// Nothing panics, and whatever is read is written validly in every format.
fn check(format: &str, data: &[u8]) {
    let formats = pchronicle_formats::registry();
    let options = ReadOptions::new().limits(ReadLimits::new().decompressed_bytes(1 << 20).depth(64));
    let _ = formats.validate("fuzz", data, &options.clone().format(format));
    let _ = formats.read_all("fuzz", data, &options.clone().lossless(false));
    let Ok(read) = formats.read_all("fuzz", data, &options.format(format)) else { return };
    resolve(&read.trajectories.iter().map(|t| LinkedRun::new("fuzz", t.run.index, &t.run.links)).collect::<Vec<_>>());
    read.trajectories.iter().for_each(|trajectory| drop(trajectory.transcript()));
    for target in formats.formats().filter(|target| target.layout().is_some()).map(|target| target.name()) {
        let mut written = Vec::new();
        let mut writer = formats.writer(target, &mut written).unwrap().reencode();
        writer.write(&read.trajectories).unwrap();
        if writer.finish().unwrap().iter().all(|loss| !loss.what.ends_with("left out")) {
            let faults = formats.validate(target, &written[..], &ReadOptions::new().format(target)).unwrap();
            assert!(faults.is_empty(), "{faults:?}\n{}", String::from_utf8_lossy(&written));
        }
    }
}
