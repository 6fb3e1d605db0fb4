//! An item's rows, kept apart until it is known that the whole item can be read.

use crate::dataset::encode::Encoder;
use crate::dataset::error::Result;
use crate::dataset::fingerprint::{Fingerprint, Fingerprinter};
use crate::dataset::id::SourceId;
use crate::dataset::manifest::Manifest;
use crate::dataset::writer::Writer;
use crate::format::Item;
use crate::model::Step;

/// How much of one item's rows waits in memory before it gets files of its own.
const STAGED_BYTES: usize = 8 << 20;

pub(super) struct Staged<'a> {
    writer: &'a Writer,
    source: SourceId,
    items: Vec<Item>,
    bytes: usize,
    own: Option<Encoder<'a>>,
    fingerprinter: Fingerprinter,
    prints: Vec<(usize, Fingerprint)>,
}

impl<'a> Staged<'a> {
    pub(super) fn new(writer: &'a Writer, source: SourceId) -> Self {
        Self {
            writer,
            source,
            items: Vec::new(),
            bytes: 0,
            own: None,
            fingerprinter: Fingerprinter::default(),
            prints: Vec::new(),
        }
    }

    /// Adds the rows to `shared`, or their own files to `large`.
    pub(super) fn release(self, shared: &mut Encoder<'_>, large: &mut Manifest, reader: &str) -> Result<()> {
        shared.fingerprints(self.source, reader, &self.prints)?;
        match self.own {
            Some(own) => own.finish().map(|files| large.append(files)),
            None => self.items.iter().try_for_each(|item| write(shared, self.source, item)),
        }
    }

    pub(super) fn push(&mut self, item: Item) -> Result<()> {
        self.prints.extend(self.fingerprinter.push(&item));
        self.bytes += match &item {
            Item::Steps { steps, .. } => steps.iter().map(weight).sum(),
            _ => 1 << 10,
        };
        self.items.push(item);
        if self.bytes > STAGED_BYTES {
            let own = self.own.get_or_insert_with(|| Encoder::new(self.writer));
            self.items.drain(..).try_for_each(|item| write(own, self.source, &item))?;
        }
        Ok(())
    }
}

fn weight(step: &Step) -> usize {
    let results = step.tool_calls.iter().flat_map(|call| &call.results).chain(&step.results);
    let arguments = step.tool_calls.iter().map(|call| call.arguments.as_json_text().len());
    let texts = results.map(|result| result.content.text.len()).chain(arguments).sum::<usize>();
    size_of::<Step>() + texts + step.message.text.len() + step.reasoning.as_ref().map_or(0, String::len)
}

fn write(encoder: &mut Encoder<'_>, source: SourceId, item: &Item) -> Result<()> {
    match item {
        Item::Steps { run, steps } => encoder.steps(source, *run, None, steps),
        Item::Run(run) => encoder.run(source, run, None),
        Item::Diagnostic(diagnostic) => encoder.diagnostic(source, diagnostic),
        Item::EndOfGroup => Ok(()),
    }
}
