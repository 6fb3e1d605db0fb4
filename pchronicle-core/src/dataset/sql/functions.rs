//! Bounds the functions that can make much of little, and the loops inside joins.
//!
//! These allocate or loop within one call, where neither the memory pool nor a
//! [checkpoint](super::checkpoint) gets a turn.

use std::hash::{Hash, Hasher};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::compute::{cast, concat};
use arrow::datatypes::{DataType, FieldRef, Float64Type, IntervalMonthDayNanoType, TimeUnit};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, Result, ScalarValue, exec_err};
use datafusion::execution::{FunctionRegistry, SessionState};
use datafusion::logical_expr::function::AccumulatorArgs;
use datafusion::logical_expr::{
    Accumulator, ColumnarValue, Documentation, Expr, ExprSchemable, LogicalPlan, ReturnFieldArgs, ScalarFunctionArgs,
    ScalarUDF, ScalarUDFImpl, Signature, Volatility, WindowFunctionDefinition, create_udaf, create_udf,
};

use super::budget::{Budget, VALUE_BYTES, row_bytes};

/// The arguments of one row of a call.
struct Row<'a> {
    arguments: &'a [Argument],
    at: usize,
}

/// An argument's bytes and, if it is a number, a time or an interval, its value. A constant has one row.
struct Argument {
    bytes: Vec<usize>,
    numbers: Vec<f64>,
}

impl Row<'_> {
    fn bytes(&self, argument: usize) -> f64 {
        let bytes = self.arguments.get(argument).and_then(|it| it.bytes.get(self.at).or(it.bytes.first()));
        bytes.map_or(0.0, |bytes| (bytes - VALUE_BYTES) as f64)
    }

    fn number(&self, argument: usize) -> f64 {
        let number = self.arguments.get(argument).and_then(|it| it.numbers.get(self.at).or(it.numbers.first()));
        number.copied().unwrap_or_default()
    }

    fn range(&self) -> f64 {
        ITEM * match self.arguments.len() {
            1 => self.number(0),
            2 => self.number(1) - self.number(0),
            // A step of 0 is left for the function to refuse.
            _ if self.number(2) == 0.0 => 0.0,
            _ => (self.number(1) - self.number(0)) / self.number(2),
        }
    }
}

const ITEM: f64 = VALUE_BYTES as f64;
/// The most pairs of bytes that `levenshtein` compares for one row, which takes some seconds.
const COMPARISONS: f64 = 4e9;

/// The most bytes that a function can give for a row.
type Estimate = fn(&Row<'_>) -> f64;

const GROWING: [(&str, Estimate); 12] = [
    ("repeat", |row| row.bytes(0) * row.number(1)),
    ("lpad", |row| row.number(1)),
    ("rpad", |row| row.number(1)),
    ("replace", |row| row.bytes(0) * (1.0 + row.bytes(2) / row.bytes(1).max(1.0))),
    // Only with flags can it replace more than one match.
    ("regexp_replace", |row| row.bytes(0) * (1.0 + row.bytes(2) * row.bytes(3).min(1.0))),
    ("range", |row| row.range()),
    ("generate_series", |row| row.range()),
    ("array_repeat", |row| (row.bytes(0) + ITEM) * row.number(1)),
    ("array_resize", |row| (row.bytes(2) + ITEM) * row.number(1)),
    ("array_replace_all", |row| row.bytes(0) * (1.0 + row.bytes(2) / ITEM)),
    ("array_replace_n", |row| row.bytes(0) * (1.0 + row.bytes(2) / ITEM)),
    ("array_to_string", |row| row.bytes(0) * (1.0 + (row.bytes(1) + row.bytes(2)) / ITEM)),
];

/// Replaces the growing functions before a query is planned, since the optimizer calls them on constants.
pub(super) fn bound_scalars(state: &mut SessionState, budget: &Arc<Budget>) -> Result<()> {
    let slow: (&str, Estimate) = ("levenshtein", |row| row.bytes(0) * row.bytes(1));
    for (name, estimate) in GROWING.into_iter().chain([slow]) {
        let bounded =
            Bounded { inner: state.udf(name)?, estimate, is_time: name == slow.0, budget: Arc::clone(budget) };
        state.register_udf(Arc::new(ScalarUDF::new_from_impl(bounded)))?;
    }
    Ok(())
}

#[derive(Debug)]
struct Bounded {
    inner: Arc<ScalarUDF>,
    estimate: Estimate,
    /// The estimate is of comparisons, and not of bytes.
    is_time: bool,
    budget: Arc<Budget>,
}

impl PartialEq for Bounded {
    fn eq(&self, other: &Self) -> bool {
        self.inner == other.inner
    }
}

impl Eq for Bounded {}

impl Hash for Bounded {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.inner.hash(state);
    }
}

/// Times and intervals are given in microseconds.
fn numbers(values: &ArrayRef) -> Result<Vec<f64>> {
    let values = match values.data_type() {
        DataType::Interval(_) => {
            let steps = values.as_primitive_opt::<IntervalMonthDayNanoType>().into_iter().flatten();
            let micros = steps.map(Option::unwrap_or_default).map(|step| {
                (f64::from(step.months) * 30.0 + f64::from(step.days)) * 86_400e6 + step.nanoseconds as f64 / 1e3
            });
            return Ok(micros.collect());
        }
        DataType::Date32 | DataType::Date64 | DataType::Timestamp(..) => {
            cast(&cast(values, &DataType::Timestamp(TimeUnit::Microsecond, None))?, &DataType::Int64)?
        }
        other if other.is_numeric() => Arc::clone(values),
        _ => return Ok(Vec::new()),
    };
    Ok(cast(&values, &DataType::Float64)?.as_primitive::<Float64Type>().iter().map(Option::unwrap_or_default).collect())
}

impl ScalarUDFImpl for Bounded {
    fn name(&self) -> &str {
        self.inner.name()
    }

    fn aliases(&self) -> &[String] {
        self.inner.aliases()
    }

    fn signature(&self) -> &Signature {
        self.inner.signature()
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        self.inner.return_type(types)
    }

    fn return_field_from_args(&self, args: ReturnFieldArgs<'_>) -> Result<FieldRef> {
        self.inner.return_field_from_args(args)
    }

    fn coerce_types(&self, types: &[DataType]) -> Result<Vec<DataType>> {
        self.inner.coerce_types(types)
    }

    fn documentation(&self) -> Option<&Documentation> {
        self.inner.documentation()
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let measure = |value: &ColumnarValue| {
            let values = match value {
                ColumnarValue::Array(values) => Arc::clone(values),
                ColumnarValue::Scalar(value) => value.to_array()?,
            };
            Ok(Argument { bytes: row_bytes([&values], values.len()), numbers: numbers(&values)? })
        };
        let arguments = call.args.iter().map(measure).collect::<Result<Vec<_>>>()?;
        let estimate = |at| (self.estimate)(&Row { arguments: &arguments, at }).max(0.0);
        let most = if self.is_time { COMPARISONS / 100.0 } else { self.budget.limit as f64 };
        if (0..call.number_rows).map(estimate).sum::<f64>() <= most {
            return self.inner.invoke_with_args(call);
        }
        // An estimate may be far too high, so the rows are made one by one, and counted as they turn out.
        let (mut results, mut bytes) = (Vec::new(), 0);
        for at in 0..call.number_rows {
            if self.is_time && estimate(at) > COMPARISONS {
                return exec_err!(
                    "the texts are too long for {}: their lengths' product is over 4 billion",
                    self.name()
                );
            }
            self.budget.allow(if self.is_time { 0 } else { (estimate(at) as usize).saturating_add(bytes) })?;
            let row = call.args.iter().map(|value| match value {
                ColumnarValue::Array(values) => ColumnarValue::Array(values.slice(at, 1)),
                constant => constant.clone(),
            });
            let row = ScalarFunctionArgs { args: row.collect(), number_rows: 1, ..call.clone() };
            let result = self.inner.invoke_with_args(row)?.into_array(1)?;
            bytes += row_bytes([&result], 1)[0];
            results.push(result);
        }
        Ok(ColumnarValue::Array(concat(&results.iter().map(AsRef::as_ref).collect::<Vec<_>>())?))
    }
}

/// Bounds the joins and the windows of a plan that is optimized.
pub(super) fn bound_operators(plan: LogicalPlan, budget: &Arc<Budget>) -> Result<LogicalPlan> {
    let bounded = plan.transform_up_with_subqueries(|plan| match plan {
        // A join gives no batch for as long as no pair passes its filter.
        LogicalPlan::Join(mut join) if join.filter.is_some() => {
            join.filter = join.filter.map(|filter| while_running(budget).call(vec![filter]));
            Ok(Transformed::yes(LogicalPlan::Join(join)))
        }
        LogicalPlan::Window(mut window) => {
            for expr in &mut window.window_expr {
                let bounded = expr.clone().transform(|expr| bound_window(expr, window.input.schema(), budget))?;
                *expr = bounded.data;
            }
            Ok(Transformed::yes(LogicalPlan::Window(window)))
        }
        other => Ok(Transformed::no(other)),
    });
    Ok(bounded?.data)
}

/// A function that gives the condition that it is given, or fails once the query is stopped.
fn while_running(budget: &Arc<Budget>) -> ScalarUDF {
    let budget = Arc::clone(budget);
    let pass = move |condition: &[ColumnarValue]| budget.check().map(|()| condition[0].clone());
    create_udf("while_running", vec![DataType::Boolean], DataType::Boolean, Volatility::Stable, Arc::new(pass))
}

/// Over a window, these aggregates give every row a copy of its whole frame.
fn bound_window(mut expr: Expr, input: &DFSchema, budget: &Arc<Budget>) -> Result<Transformed<Expr>> {
    let Expr::WindowFunction(window) = &mut expr else { return Ok(Transformed::no(expr)) };
    let inner = match &window.fun {
        WindowFunctionDefinition::AggregateUDF(it) if ["array_agg", "string_agg"].contains(&it.name()) => {
            Arc::clone(it)
        }
        _ => return Ok(Transformed::no(expr)),
    };
    let types = window.params.args.iter().map(|argument| argument.get_type(input)).collect::<Result<Vec<_>>>()?;
    let (name, result) = (inner.name().to_owned(), Arc::new(inner.return_type(&types)?));
    let (budget, given) = (Arc::clone(budget), Arc::new(AtomicUsize::new(0)));
    let accumulator = move |args: AccumulatorArgs<'_>| -> Result<Box<dyn Accumulator>> {
        let (budget, given) = (Arc::clone(&budget), Arc::clone(&given));
        Ok(Box::new(Framed { inner: inner.accumulator(args)?, budget, given, new_rows: 0 }))
    };
    let bounded = create_udaf(&name, types, result, Volatility::Immutable, Arc::new(accumulator), Arc::default());
    window.fun = WindowFunctionDefinition::AggregateUDF(Arc::new(bounded));
    Ok(Transformed::yes(expr))
}

#[derive(Debug)]
struct Framed {
    inner: Box<dyn Accumulator>,
    budget: Arc<Budget>,
    /// The bytes of the values so far, in all partitions of the window.
    given: Arc<AtomicUsize>,
    /// The rows that joined the frame since the last value, which each get the next.
    new_rows: usize,
}

impl Accumulator for Framed {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        self.new_rows += values.first().map_or(0, |values| values.len());
        self.inner.update_batch(values)
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        let value = self.inner.evaluate()?;
        let bytes = value.size().saturating_mul(std::mem::take(&mut self.new_rows).max(1));
        self.budget.allow(self.given.fetch_add(bytes, Relaxed).saturating_add(bytes)).map(|()| value)
    }

    fn size(&self) -> usize {
        self.inner.size()
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        self.inner.state()
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        self.inner.merge_batch(states)
    }

    fn retract_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        self.inner.retract_batch(values)
    }

    fn supports_retract_batch(&self) -> bool {
        self.inner.supports_retract_batch()
    }
}
