//! Each reader beside `serde_json` parsing the same bytes into `Value`s, then time and memory at ten
//! times the size. Files given as arguments are measured in place of the generated ones, and
//! `--speed [NAME]` gives only the first table.

#[path = "formats/corpus.rs"]
mod corpus;

use std::{
    fs::{self, File},
    hint::black_box,
    io::{BufWriter, Read},
    ops::ControlFlow,
    path::Path,
    process::Command,
    sync::LazyLock,
    time::Instant,
};

use benches::{Result, memory_mib};
use corpus::{GENERATORS, Generator, generate};
use pchronicle_core::{
    format::{Item, ReadOptions, Registry},
    model::Speaker,
};
use serde_json::Value;

const SIZE: usize = 8 << 20;
const ROUNDS: usize = 15;

/// Reads into the model, and returns the number of agent steps.
fn read(bytes: impl Read, lossless: bool) -> Result<u64> {
    static FORMATS: LazyLock<Registry> = LazyLock::new(pchronicle_formats::registry);
    let mut replies = 0;
    let report = FORMATS.read("corpus", bytes, &ReadOptions::new().lossless(lossless), |item| {
        if let Item::Steps { steps, .. } = black_box(&item) {
            replies += steps.iter().filter(|step| step.source == Speaker::Agent).count() as u64;
        }
        ControlFlow::Continue(())
    })?;
    assert_eq!(report.errors, 0);
    Ok(replies)
}

/// The peer at its best: text that is known to be UTF-8, and one record in memory at a time.
fn peer(text: &str) -> Result<u64> {
    let values = serde_json::Deserializer::from_str(text).into_iter::<Value>();
    Ok(values
        .map(|value| value.map(|value| u64::from(!black_box(value).is_null())))
        .sum::<serde_json::Result<u64>>()?)
}

fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn compare(name: &str, text: &str) -> Result {
    let contestants: [&dyn Fn() -> Result<u64>; 3] =
        [&|| peer(text), &|| read(text.as_bytes(), false), &|| read(text.as_bytes(), true)];
    let (mut times, repeats) = ([const { Vec::new() }; 3], (SIZE / 4 / text.len().max(1)).max(1));
    for _ in 0..ROUNDS {
        for (contestant, times) in contestants.iter().zip(&mut times) {
            let start = Instant::now();
            (0..repeats).try_for_each(|_| contestant().map(drop))?;
            times.push(start.elapsed().as_secs_f64());
        }
    }
    // Neighbours in time share the machine's mood, so ratios are taken within a round.
    let [tables_ratio, lossless_ratio] =
        [1, 2].map(|ours| median(times[0].iter().zip(&times[ours]).map(|(peer, ours)| peer / ours)));
    let [peer, tables, lossless] = times.map(|times| (text.len() * repeats) as f64 / 1e6 / median(times));
    println!("| {name} | {peer:.0} | {tables:.0} | {tables_ratio:.2} | {lossless:.0} | {lossless_ratio:.2} |");
    Ok(())
}

/// Reads a file in a process of its own, and gives the time in ms and the peak MiB.
fn measure_apart(file: &Path) -> Result<(f64, f64)> {
    let output = Command::new(std::env::current_exe()?).arg("--measure").arg(file).output()?;
    let output = String::from_utf8(output.stdout)?;
    let (time, peak) = output.trim().split_once(' ').ok_or("the measuring process failed")?;
    Ok((time.parse()?, peak.parse()?))
}

fn measure_here(file: &str) -> Result {
    let start = Instant::now();
    read(File::open(file)?, false)?;
    let time = start.elapsed();
    println!("{} {}", time.as_secs_f64() * 1e3, memory_mib("VmHWM")?);
    Ok(())
}

fn main() -> Result {
    let args: Vec<_> = std::env::args().skip(1).filter(|arg| arg != "--bench").collect();
    if let [flag, file] = &args[..]
        && flag == "--measure"
    {
        return measure_here(file);
    }
    println!("| Input | serde_json MB/s | Reader MB/s | Ratio | Lossless MB/s | Ratio |\n|---|--:|--:|--:|--:|--:|");
    if args.first().is_some_and(|arg| arg != "--speed") {
        return args.iter().try_for_each(|file| compare(file, &fs::read_to_string(file)?));
    }
    for (name, generator) in
        GENERATORS.into_iter().filter(|(name, _)| args.get(1).is_none_or(|only| name.contains(only)))
    {
        let mut bytes = Vec::new();
        let turns = generate(generator, SIZE, false, &mut bytes)?;
        assert_eq!(read(&bytes[..], false)?, turns, "{name} was misread");
        compare(name, std::str::from_utf8(&bytes)?)?;
    }
    if !args.is_empty() {
        return Ok(());
    }
    println!(
        "\n| Input | ms, 8 MiB | ms, 80 MiB | Growth | Peak MiB, 8 MiB | Peak MiB, 80 MiB | Growth |\n|---|--:|--:|--:|--:|--:|--:|"
    );
    let folder = tempfile::tempdir()?;
    let inputs = GENERATORS.into_iter().map(|(name, generator)| (name, generator, false));
    for (name, generator, array) in inputs.chain([("atif, one array", corpus::atif as Generator, true)]) {
        let files = ["small", "large"].map(|name| folder.path().join(name));
        for (file, size) in files.iter().zip([SIZE, 10 * SIZE]) {
            generate(generator, size, array, BufWriter::new(File::create(file)?))?;
        }
        let pairs =
            (0..7).map(|_| Ok([measure_apart(&files[0])?, measure_apart(&files[1])?])).collect::<Result<Vec<_>>>()?;
        let [small, large] = [0, 1]
            .map(|size| (median(pairs.iter().map(|pair| pair[size].0)), median(pairs.iter().map(|pair| pair[size].1))));
        let (time, memory) = (median(pairs.iter().map(|[small, large]| large.0 / small.0)), large.1 / small.1);
        println!(
            "| {name} | {:.0} | {:.0} | {time:.1} | {:.1} | {:.1} | {memory:.1} |",
            small.0, large.0, small.1, large.1
        );
    }
    Ok(())
}
