//! Lets `WHERE` name a column of `USING` without its table, as standard SQL does and DataFusion does not.

use std::collections::HashMap;
use std::ops::ControlFlow::{self, Continue};

use datafusion::sql::parser::Statement;
use datafusion::sql::sqlparser::ast::{
    Expr, Ident, JoinConstraint, JoinOperator, Query, Select, TableFactor, TableWithJoins, VisitMut, VisitorMut,
};

pub(super) fn qualify(statement: &mut Statement) {
    match statement {
        Statement::Explain(explain) => qualify(&mut explain.statement),
        Statement::Statement(statement) => _ = statement.visit(&mut Selects),
        _ => {}
    }
}

struct Selects;

impl VisitorMut for Selects {
    type Break = ();

    fn pre_visit_select(&mut self, select: &mut Select) -> ControlFlow<()> {
        let tables = select.from.iter().flat_map(merged_columns).collect();
        select.selection.visit(&mut Condition { tables, depth: 0 })
    }
}

/// For each column that `USING` merges, a table whose own column has the same values. After a full join none has.
fn merged_columns(from: &TableWithJoins) -> HashMap<String, Ident> {
    use JoinOperator::{FullOuter, Inner, Join, Left, LeftOuter, Right, RightOuter};
    let mut tables = HashMap::new();
    for (at, join) in from.joins.iter().enumerate() {
        let (columns, table) = match &join.join_operator {
            Join(on) | Inner(on) | Right(on) | RightOuter(on) => (on, name(&join.relation)),
            Left(on) | LeftOuter(on) if at == 0 => (on, name(&from.relation)),
            FullOuter(_) => return HashMap::new(),
            _ => continue,
        };
        if let (JoinConstraint::Using(columns), Some(table)) = (columns, table) {
            let columns = columns.iter().filter_map(|column| column.0.last()?.as_ident());
            tables.extend(columns.map(|column| (folded(column), table.clone())));
        }
    }
    tables
}

fn name(table: &TableFactor) -> Option<&Ident> {
    match table {
        TableFactor::Table { alias: Some(alias), .. } | TableFactor::Derived { alias: Some(alias), .. } => {
            Some(&alias.name)
        }
        TableFactor::Table { name, .. } => name.0.last()?.as_ident(),
        _ => None,
    }
}

fn folded(name: &Ident) -> String {
    if name.quote_style.is_some() { name.value.clone() } else { name.value.to_lowercase() }
}

struct Condition {
    tables: HashMap<String, Ident>,
    /// A subquery's names are its own.
    depth: usize,
}

impl VisitorMut for Condition {
    type Break = ();

    fn pre_visit_query(&mut self, _: &mut Query) -> ControlFlow<()> {
        self.depth += 1;
        Continue(())
    }

    fn post_visit_query(&mut self, _: &mut Query) -> ControlFlow<()> {
        self.depth -= 1;
        Continue(())
    }

    fn post_visit_expr(&mut self, expression: &mut Expr) -> ControlFlow<()> {
        if let (0, Expr::Identifier(column)) = (self.depth, &*expression)
            && let Some(table) = self.tables.get(&folded(column))
        {
            *expression = Expr::CompoundIdentifier(vec![table.clone(), column.clone()]);
        }
        Continue(())
    }
}
