//! Refuses SQL that nests too deeply to be planned and run.
//!
//! The parser, the planner and the operators all recurse, and a stack overflow aborts the process.
//! These limits and the stack sizes in [`threads`](super::threads) are chosen together.

use std::collections::HashMap;
use std::ops::ControlFlow::{self, Break, Continue};

use arrow::datatypes::DataType;
use datafusion::common::plan_err;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{self, LogicalPlan};
use datafusion::sql::parser::Statement;
use datafusion::sql::sqlparser::ast::{Expr, Query, Select, TableFactor, Visit, Visitor};
use datafusion::sql::sqlparser::dialect::Dialect;
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::tokenizer::{Token, Tokenizer};

use super::failure::classify;
use crate::dataset::error::{Error, Result, cause};

/// The most levels of an expression, as in SQLite.
const DEPTH: usize = 1000;
/// The most `SELECT`s and tables.
const RELATIONS: usize = 1000;
/// The most lists and structs, one within another.
const TYPE_DEPTH: usize = 16;
/// The most tokens on the way to any one token. It bounds the depth of the parser's tree, which is dropped recursively.
const CHAIN: usize = 16_000;
/// What a token counts for if the parser or the planner recurses on it with no limit of its own.
const NESTING_TOKEN: usize = 32;

fn too_deep() -> Error {
    let advice = "write a long chain of ORs as IN (…), and one of other operators in parenthesized groups";
    Error::Sql { cause: cause(format!("the query nests over the limit of {DEPTH} levels; {advice}")) }
}

fn too_many() -> Error {
    let reason = format!("the query is over the limit of {RELATIONS} SELECTs and tables, a CTE's counted at each use");
    Error::Sql { cause: cause(reason) }
}

/// A list in brackets, or the branches of a `CASE`.
#[derive(Default)]
struct List {
    is_case: bool,
    /// The tokens of the item at hand, and the longest chain in brackets within it.
    own: usize,
    inner: usize,
    /// The longest chain of the items before it.
    longest: usize,
}

impl List {
    fn end_item(&mut self) -> usize {
        self.longest = self.longest.max(self.own + self.inner);
        (self.own, self.inner) = (0, 0);
        self.longest
    }
}

/// Checks the text before it is parsed. Lists may have any length.
pub(super) fn check_text(sql: &str, dialect: &dyn Dialect) -> Result<()> {
    // What cannot be read is left for the parser to explain.
    let tokens = Tokenizer::new(dialect, sql).tokenize().unwrap_or_default();
    let (mut list, mut outer, mut set_operators) = (List::default(), Vec::new(), 0);
    for token in &tokens {
        let keyword = if let Token::Word(word) = token { word.keyword } else { Keyword::NoKeyword };
        match (token, keyword) {
            (Token::Whitespace(_), _) => {}
            (Token::Comma, _) => _ = list.end_item(),
            (_, Keyword::WHEN) if list.is_case => _ = list.end_item(),
            (Token::LParen | Token::LBracket | Token::LBrace, _) | (_, Keyword::CASE) => {
                list.own += if *token == Token::LBracket { NESTING_TOKEN } else { 1 };
                outer.push(std::mem::replace(&mut list, List { is_case: keyword == Keyword::CASE, ..List::default() }));
            }
            (Token::RParen | Token::RBracket | Token::RBrace, _) | (_, Keyword::END)
                if list.is_case || keyword != Keyword::END =>
            {
                let longest = list.end_item();
                list = outer.pop().unwrap_or_default();
                list.inner = list.inner.max(longest);
            }
            (_, Keyword::UNION | Keyword::EXCEPT | Keyword::INTERSECT | Keyword::MINUS) => set_operators += 1,
            (_, Keyword::ARRAY | Keyword::STRUCT | Keyword::EXPLAIN | Keyword::INTERVAL) => list.own += NESTING_TOKEN,
            _ => list.own += 1,
        }
        if set_operators > RELATIONS {
            return Err(too_many());
        }
        if list.own + list.inner > CHAIN || outer.len() > DEPTH {
            return Err(too_deep());
        }
    }
    Ok(())
}

/// Checks the statement before it is planned.
pub(super) fn check(statement: &Statement) -> Result<()> {
    match statement {
        Statement::Explain(explain) => check(&explain.statement),
        Statement::Statement(statement) => statement.visit(&mut Measure::default()).break_value().map_or(Ok(()), Err),
        _ => Ok(()),
    }
}

/// Checks the types in a plan. Arrow recurses on them, also on the host's threads.
pub(super) fn check_types(plan: &LogicalPlan) -> Result<()> {
    let check = |data_type: &DataType| match is_deeper(data_type, TYPE_DEPTH) {
        true => plan_err!("a list or a struct nests over the limit of {TYPE_DEPTH} levels"),
        false => Ok(TreeNodeRecursion::Continue),
    };
    let checked = plan.apply_with_subqueries(|plan| {
        plan.schema().fields().iter().try_for_each(|field| check(field.data_type()).map(drop))?;
        plan.apply_expressions(|expr| {
            expr.apply(|expr| match expr {
                logical_expr::Expr::Cast(cast) => check(cast.field.data_type()),
                logical_expr::Expr::TryCast(cast) => check(cast.field.data_type()),
                _ => Ok(TreeNodeRecursion::Continue),
            })
        })
    });
    checked.map(drop).map_err(classify)
}

fn is_deeper(data_type: &DataType, levels: usize) -> bool {
    use DataType::{FixedSizeList, LargeList, List, Map, Struct};
    let fields = match data_type {
        List(item) | LargeList(item) | FixedSizeList(item, _) | Map(item, _) => std::slice::from_ref(item),
        Struct(fields) => &fields[..],
        _ => &[],
    };
    fields.iter().any(|field| levels == 0 || is_deeper(field.data_type(), levels - 1))
}

/// The size of a query. The optimizer may put the expressions of a query that is read into those of its reader,
/// so their depths add up.
#[derive(Clone, Copy, Default)]
struct Size {
    relations: usize,
    own_depth: usize,
    depth_below: usize,
}

#[derive(Default)]
struct Measure {
    size: Size,
    depth: usize,
    /// The size and the depth so far of each query that this one is in.
    outer: Vec<(Size, usize)>,
    /// The name of each CTE's query, and the size of those that were visited.
    names: HashMap<*const Query, String>,
    ctes: HashMap<String, Size>,
}

impl Measure {
    fn add(&mut self, read: Size) -> ControlFlow<Error> {
        self.size.relations += read.relations;
        self.size.depth_below = self.size.depth_below.max(read.own_depth + read.depth_below);
        match self.size {
            size if size.relations > RELATIONS => Break(too_many()),
            size if size.own_depth + size.depth_below > DEPTH => Break(too_deep()),
            _ => Continue(()),
        }
    }
}

const ONE_RELATION: Size = Size { relations: 1, own_depth: 0, depth_below: 0 };

impl Visitor for Measure {
    type Break = Error;

    fn pre_visit_query(&mut self, query: &Query) -> ControlFlow<Error> {
        let ctes = query.with.iter().flat_map(|with| &with.cte_tables);
        self.names.extend(ctes.map(|cte| (&raw const *cte.query, cte.alias.name.value.to_lowercase())));
        self.outer.push((std::mem::take(&mut self.size), std::mem::take(&mut self.depth)));
        Continue(())
    }

    fn post_visit_query(&mut self, query: &Query) -> ControlFlow<Error> {
        let size = self.size;
        (self.size, self.depth) = self.outer.pop().unwrap_or_default();
        let Some(name) = self.names.remove(&std::ptr::from_ref(query)) else { return self.add(size) };
        // Of two CTEs with one name, the larger stands for both.
        let known = self.ctes.entry(name).or_default();
        known.relations = known.relations.max(size.relations);
        known.depth_below = known.depth_below.max(size.own_depth + size.depth_below);
        Continue(())
    }

    fn pre_visit_select(&mut self, _: &Select) -> ControlFlow<Error> {
        self.add(ONE_RELATION)
    }

    fn pre_visit_table_factor(&mut self, table: &TableFactor) -> ControlFlow<Error> {
        if let TableFactor::Table { name, .. } = table
            && let Some(cte) = name.0.last().and_then(|name| self.ctes.get(&name.as_ident()?.value.to_lowercase()))
        {
            self.add(*cte)?;
        }
        self.add(ONE_RELATION)
    }

    fn pre_visit_expr(&mut self, _: &Expr) -> ControlFlow<Error> {
        self.depth += 1;
        self.size.own_depth = self.size.own_depth.max(self.depth);
        self.add(Size::default())
    }

    fn post_visit_expr(&mut self, _: &Expr) -> ControlFlow<Error> {
        self.depth -= 1;
        Continue(())
    }
}
