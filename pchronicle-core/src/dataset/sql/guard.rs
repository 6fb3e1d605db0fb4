//! Lets through only SQL that reads the Dataset's tables.
//!
//! The session has no way to reach a file in the first place. These checks come before planning
//! so that the error names the real cause, and the plan is checked once more afterwards.

use std::ops::ControlFlow;

use datafusion::config::Dialect;
use datafusion::execution::SessionState;
use datafusion::execution::context::SQLOptions;
use datafusion::logical_expr::LogicalPlan;
use datafusion::sql::parser::Statement;
use datafusion::sql::sqlparser::ast;
use datafusion::sql::sqlparser::dialect::{GenericDialect, PostgreSqlDialect};

use super::complexity;
use super::failure::{classify, closest};
use crate::dataset::error::{Error, Result};
use crate::dataset::table::Table;

pub(super) async fn plan(state: &SessionState, sql: &str) -> Result<LogicalPlan> {
    complexity::check_text(sql, &PostgreSqlDialect {})?;
    complexity::check_text(sql, &GenericDialect)?;
    // Only PostgreSQL's dialect reads `a ->> 'b' = c` as people mean it. The other has more, such as `* EXCLUDE`.
    let parse = |dialect| state.sql_to_statement(sql, &dialect);
    let mut statement = parse(Dialect::PostgreSQL).or_else(|_| parse(Dialect::Generic)).map_err(|error| {
        // A statement that writes is refused as such, even in a syntax that is not understood.
        let mut verbs =
            sql.split(';').filter_map(|statement| Some(statement.split_whitespace().next()?.to_uppercase()));
        match verbs.find(|verb| WRITING_VERBS.contains(&verb.as_str())) {
            Some(statement) => Error::NotReadOnly { statement },
            None => classify(error),
        }
    })?;
    complexity::check(&statement)?;
    check_statement(&statement)?;
    check_tables(state, &statement)?;
    check_parameters(&statement)?;
    super::using::qualify(&mut statement);
    let plan = state.statement_to_plan(statement).await.map_err(classify)?;
    complexity::check_types(&plan)?;
    let reading = SQLOptions::new().with_allow_ddl(false).with_allow_dml(false).with_allow_statements(false);
    match reading.verify_plan(&plan) {
        Ok(()) => Ok(plan),
        Err(_) => Err(Error::NotReadOnly { statement: "a query that stores its result".into() }),
    }
}

const WRITING_VERBS: [&str; 12] =
    ["ALTER", "ATTACH", "COPY", "CREATE", "DELETE", "DROP", "EXPORT", "INSERT", "MERGE", "SET", "TRUNCATE", "UPDATE"];

fn check_statement(statement: &Statement) -> Result<()> {
    use ast::Statement::{ExplainTable, Query, ShowColumns, ShowFunctions, ShowTables};
    match statement {
        Statement::Explain(explain) => return check_statement(&explain.statement),
        Statement::CreateExternalTable(_) => {
            return Err(Error::ReadsFiles { name: "CREATE EXTERNAL TABLE".into() });
        }
        Statement::Statement(statement) => match &**statement {
            Query(query) if !writes(&query.body) => return Ok(()),
            ExplainTable { .. } | ShowColumns { .. } | ShowTables { .. } | ShowFunctions { .. } => return Ok(()),
            _ => {}
        },
        _ => {}
    }
    let verb = statement.to_string().split_whitespace().next().unwrap_or_default().to_owned();
    let statement = if verb == "WITH" { "a query that changes a table".into() } else { verb };
    Err(Error::NotReadOnly { statement })
}

fn writes(body: &ast::SetExpr) -> bool {
    use ast::SetExpr::{Delete, Insert, Merge, Update};
    matches!(body, Insert(_) | Update(_) | Delete(_) | Merge(_))
}

fn check_parameters(statement: &Statement) -> Result<()> {
    let Statement::Statement(statement) = statement else { return Ok(()) };
    let found = ast::visit_expressions(statement, |expression| match expression {
        ast::Expr::Value(ast::ValueWithSpan { value: ast::Value::Placeholder(name), .. }) if name.starts_with('?') => {
            ControlFlow::Break(Error::invalid("parameters", format!("write $1, $2 or $name in place of {name}")))
        }
        _ => ControlFlow::Continue(()),
    });
    found.break_value().map_or(Ok(()), Err)
}

fn check_tables(state: &SessionState, statement: &Statement) -> Result<()> {
    let known = || Table::public().map(Table::name).chain(["revisions", "labels"]);
    for reference in state.resolve_table_references(statement).map_err(classify)? {
        let name = reference.table();
        if known().any(|table| table == name)
            || reference.schema() == Some("information_schema")
            || state.table_functions().contains_key(name)
        {
            continue;
        }
        let is_reader = name.starts_with("read_") || name.ends_with("_scan") || name == "glob";
        let is_file_type = ["csv", "json", "jsonl", "parquet"].contains(&name);
        if is_reader || is_file_type || name.contains(['/', '\\', '.', ':', '*']) {
            return Err(Error::ReadsFiles { name: reference.to_string() });
        }
        let known: Vec<String> = known().map(String::from).collect();
        return Err(Error::UnknownTable { name: name.into(), suggestion: closest(name, &known), known });
    }
    Ok(())
}
