//! Makes a date that is compared with a time mean midnight in that time's zone.
//!
//! DataFusion would drop the zone instead, and so cut every day at midnight UTC.

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::common::tree_node::Transformed;
use datafusion::common::{DFSchema, Result};
use datafusion::config::ConfigOptions;
use datafusion::logical_expr::expr_rewriter::FunctionRewrite;
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan, Operator, cast};
use datafusion::optimizer::AnalyzerRule;
use datafusion::optimizer::analyzer::function_rewrite::ApplyFunctionRewrites;

pub(super) fn in_zone(plan: LogicalPlan, options: &ConfigOptions) -> Result<LogicalPlan> {
    ApplyFunctionRewrites::new(vec![Arc::new(LocalMidnight)]).analyze(plan, options)
}

#[derive(Debug)]
struct LocalMidnight;

impl FunctionRewrite for LocalMidnight {
    fn name(&self) -> &str {
        "local_midnight"
    }

    fn rewrite(&self, mut expr: Expr, schema: &DFSchema, _: &ConfigOptions) -> Result<Transformed<Expr>> {
        use Operator::{Eq, Gt, GtEq, IsDistinctFrom, IsNotDistinctFrom, Lt, LtEq, NotEq};
        let operands: Vec<&mut Expr> = match &mut expr {
            Expr::BinaryExpr(both)
                if matches!(both.op, Eq | NotEq | Lt | LtEq | Gt | GtEq | IsDistinctFrom | IsNotDistinctFrom) =>
            {
                vec![&mut both.left, &mut both.right]
            }
            Expr::Between(range) => vec![&mut range.expr, &mut range.low, &mut range.high],
            Expr::InList(list) => list.list.iter_mut().chain([&mut *list.expr]).collect(),
            _ => Vec::new(),
        };
        // An operand without a type is left for the planner to explain.
        let types: Vec<_> = operands.iter().map(|operand| operand.get_type(schema).ok()).collect();
        let zoned = types.iter().flatten().find(|kind| matches!(kind, DataType::Timestamp(_, Some(_))));
        let Some(zoned @ DataType::Timestamp(unit, _)) = zoned else { return Ok(Transformed::no(expr)) };
        let mut changed = false;
        for (operand, kind) in operands.into_iter().zip(&types) {
            if matches!(kind, Some(DataType::Date32 | DataType::Date64)) {
                *operand = cast(cast(operand.clone(), DataType::Timestamp(*unit, None)), zoned.clone());
                changed = true;
            }
        }
        Ok(Transformed::new_transformed(expr, changed))
    }
}
