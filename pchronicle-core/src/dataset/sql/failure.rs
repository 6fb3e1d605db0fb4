//! Turns DataFusion's errors into ours.

use datafusion::common::utils::datafusion_strsim::levenshtein;
use datafusion::common::{DataFusionError, SchemaError};

use crate::dataset::error::{Error, cause};

pub(super) fn classify(error: DataFusionError) -> Error {
    if let Some(ours) = Error::within(&error) {
        return ours;
    }
    if let DataFusionError::SchemaError(error, _) = error.find_root()
        && let SchemaError::FieldNotFound { field, valid_fields } = &**error
    {
        let mut known: Vec<String> = Vec::new();
        for column in valid_fields {
            if !known.contains(&column.name) {
                known.push(column.name.clone());
            }
        }
        // A right name under the wrong table is corrected by naming the right table.
        let elsewhere = valid_fields.iter().find(|column| column.name == field.name);
        let suggestion = elsewhere.map(|column| column.flat_name()).or_else(|| closest(&field.name, &known));
        return Error::UnknownColumn { name: field.flat_name(), suggestion, known };
    }
    match error {
        // Which rule met a wrong value says nothing about the query.
        DataFusionError::Context(step, inner) if step.starts_with("Optimizer rule") => classify(*inner),
        error => Error::Sql { cause: cause(error) },
    }
}

/// The known name that `name` is most likely a misspelling, or a part, of.
pub(super) fn closest(name: &str, known: &[String]) -> Option<String> {
    let name = name.to_lowercase();
    let distance = |other: &&String| levenshtein(&name, other);
    let near = known.iter().filter(|other| 2 * distance(other) <= name.len().min(other.len()));
    let containing = || known.iter().filter(|other| name.len() > 2 && other.contains(&name)).min_by_key(distance);
    near.min_by_key(distance).or_else(containing).cloned()
}
