//! The values of a query's placeholders.

use std::collections::HashMap;
use std::ops::ControlFlow;

use datafusion::common::ScalarValue;
use datafusion::logical_expr::LogicalPlan;
use datafusion::sql::parser::Statement;
use datafusion::sql::sqlparser::ast::{self, visit_expressions_mut};
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::parser::Parser;

use super::failure::classify;
use crate::dataset::error::{DatasetError, Result};

/// By name, without the `$`.
#[derive(Clone, Debug, Default)]
pub(super) struct Parameters(pub(super) HashMap<String, ScalarValue>);

impl Parameters {
    /// Puts the values into the plan. Each placeholder needs one, and each value a placeholder.
    pub(super) fn fill(&self, plan: LogicalPlan) -> Result<LogicalPlan> {
        let wanted = plan.get_parameter_names().map_err(classify)?;
        if let Some(name) = wanted.iter().filter(|name| self.value(name).is_none()).min() {
            return Err(DatasetError::invalid("parameters", format!("{name} has no value")));
        }
        if let Some(name) = self.0.keys().filter(|name| !wanted.contains(&format!("${name}"))).min() {
            return Err(DatasetError::invalid("parameters", format!("the query has no ${name}")));
        }
        if wanted.is_empty() { Ok(plan) } else { plan.with_param_values(self.0.clone()).map_err(classify) }
    }

    /// Casts each placeholder to the type of its value, so that none has to be inferred.
    pub(super) fn state_types(&self, statement: &mut Statement) {
        let cast = |name: &str| {
            let sql = format!("arrow_cast({name}, '{}')", self.value(name)?.data_type());
            Parser::new(&GenericDialect).try_with_sql(&sql).and_then(|mut parser| parser.parse_expr()).ok()
        };
        match statement {
            Statement::Explain(explain) => self.state_types(&mut explain.statement),
            Statement::Statement(statement) => {
                let _ = visit_expressions_mut(&mut **statement, |expression| {
                    if let ast::Expr::Value(value) = expression
                        && let ast::Value::Placeholder(name) = &value.value
                        && let Some(typed) = cast(name)
                    {
                        *expression = typed;
                    }
                    ControlFlow::<()>::Continue(())
                });
            }
            _ => {}
        }
    }

    fn value(&self, placeholder: &str) -> Option<&ScalarValue> {
        self.0.get(placeholder.trim_start_matches('$'))
    }
}
