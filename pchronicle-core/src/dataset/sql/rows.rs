//! Reading a result into the caller's own types.

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use arrow::datatypes::{DataType, FieldRef, Fields};
use arrow::json::writer::{EncoderOptions, make_encoder};
use serde::de::{self, DeserializeOwned, DeserializeSeed, Deserializer, IntoDeserializer, Visitor};
use serde_json::{Error as Mismatch, Value};

use super::failure::classify;
use crate::dataset::error::{Error, Result, cause};

/// Appends the rows of `batch` to `rows`.
pub(super) fn read<T: DeserializeOwned>(batch: &RecordBatch, rows: &mut Vec<T>) -> Result<()> {
    let fields = batch.schema_ref().fields();
    let columns = fields.iter().zip(batch.columns()).map(|(field, column)| Ok(values(field, column)?.into_iter()));
    let mut columns = columns.collect::<Result<Vec<_>>>()?;
    for _ in 0..batch.num_rows() {
        let row = Row { fields, values: columns.iter_mut().filter_map(Iterator::next).collect(), next: 0 };
        let (index, type_name) = (rows.len() as u64, std::any::type_name::<T>());
        rows.push(T::deserialize(row).map_err(|error| Error::Row { index, type_name, cause: cause(error) })?);
    }
    Ok(())
}

fn values(field: &FieldRef, column: &ArrayRef) -> Result<Vec<Value>> {
    match column.data_type() {
        DataType::Null => return Ok(vec![Value::Null; column.len()]),
        DataType::Utf8 => return Ok(column.as_string::<i32>().iter().map(Value::from).collect()),
        _ => {}
    }
    let options = EncoderOptions::default().with_explicit_nulls(true);
    let mut encoder = make_encoder(field, column, &options).map_err(|error| classify(error.into()))?;
    let mut text = Vec::new();
    let value = |at| {
        if encoder.is_null(at) {
            return Ok(Value::Null);
        }
        text.clear();
        encoder.encode(at, &mut text);
        serde_json::from_slice(&text).map_err(|error| Error::Sql { cause: cause(error) })
    };
    (0..column.len()).map(value).collect()
}

/// One row, which is a map, a sequence or its only value, whichever the type asks for.
struct Row<'a> {
    fields: &'a Fields,
    values: Vec<Value>,
    next: usize,
}

impl Row<'_> {
    fn take<T>(&mut self, read: impl FnOnce(Value) -> Result<T, Mismatch>) -> Result<T, Mismatch> {
        let (field, value) = (self.fields.get(self.next), self.values.get_mut(self.next));
        let (field, value) = field.zip(value).ok_or_else(|| de::Error::custom("there are no more columns"))?;
        self.next += 1;
        read(value.take()).map_err(|error| de::Error::custom(format_args!("column {}: {error}", field.name())))
    }

    fn expect_columns(&self, wanted: usize) -> Result<(), Mismatch> {
        match self.values.len() {
            found if found == wanted => Ok(()),
            found => Err(de::Error::custom(format_args!("it has {found} columns, and the type takes {wanted}"))),
        }
    }
}

impl<'de> de::SeqAccess<'de> for Row<'_> {
    type Error = Mismatch;

    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, Mismatch> {
        (self.next < self.values.len()).then(|| self.take(|value| seed.deserialize(value))).transpose()
    }
}

impl<'de> de::MapAccess<'de> for Row<'_> {
    type Error = Mismatch;

    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, Mismatch> {
        let Some(name) = self.fields.get(self.next).map(|field| field.name().as_str()) else { return Ok(None) };
        // A map would keep only one of them.
        if self.fields[..self.next].iter().any(|earlier| earlier.name() == name) {
            return Err(de::Error::custom(format_args!("two columns are named {name}; rename one with AS")));
        }
        seed.deserialize(name.into_deserializer()).map(Some)
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Mismatch> {
        self.take(|value| seed.deserialize(value))
    }
}

macro_rules! from_only_column {
    ($($method:ident $(($($argument:ident: $kind:ty),*))?)*) => {
        $(fn $method<V: Visitor<'de>>(mut self, $($($argument: $kind,)*)? visitor: V) -> Result<V::Value, Mismatch> {
            self.expect_columns(1)?;
            self.take(|value| value.$method($($($argument,)*)? visitor))
        })*
    };
}

impl<'de> Deserializer<'de> for Row<'_> {
    type Error = Mismatch;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mismatch> {
        visitor.visit_map(self)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mismatch> {
        visitor.visit_seq(self)
    }

    fn deserialize_tuple<V: Visitor<'de>>(self, len: usize, visitor: V) -> Result<V::Value, Mismatch> {
        self.expect_columns(len)?;
        visitor.visit_seq(self)
    }

    fn deserialize_tuple_struct<V: Visitor<'de>>(self, _: &str, len: usize, visitor: V) -> Result<V::Value, Mismatch> {
        self.deserialize_tuple(len, visitor)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &str, visitor: V) -> Result<V::Value, Mismatch> {
        visitor.visit_newtype_struct(self)
    }

    from_only_column! {
        deserialize_bool deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64 deserialize_i128
        deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64 deserialize_u128 deserialize_f32 deserialize_f64
        deserialize_char deserialize_str deserialize_string deserialize_bytes deserialize_byte_buf deserialize_option
        deserialize_enum(name: &'static str, variants: &'static [&'static str])
    }

    serde::forward_to_deserialize_any!(unit unit_struct map struct identifier ignored_any);
}
