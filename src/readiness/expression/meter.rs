//! Rewrites an expression so that it pays as it runs. Each operand passes through a function that charges for it
//! before it is used, so the work between two charges is linear in values that are already paid for.

use std::collections::BTreeSet;

use cel::{
    Context, ExecutionError, FunctionContext, IdedExpr,
    common::{
        ast::{CallExpr, EntryExpr, Expr, LiteralValue, MapExpr, StructExpr, operators},
        types::{CelBool, CelInt, CelString},
        value::{CowVal, Val},
    },
};

use super::{
    budget::{self, Limit},
    pattern,
    values::size,
};

// No expression can spell these names.
const TIME: &str = "@time";
const STEP: &str = "@step";
const HOLD: &str = "@hold";
const KEEP: &str = "@keep";
const SHORT: &str = "@short";
const MATCHES: &str = "@matches";

/// Reading a duration takes eight times the memory of its text.
const LONGEST_DURATION: usize = 1024;

type Outcome<'b, 'v> = Result<CowVal<'b, 'v>, ExecutionError>;
type Function = Box<dyn for<'b, 'v> Fn(&mut FunctionContext<'b, 'v>) -> Outcome<'b, 'v> + Send + Sync>;

/// Gives the context the functions that a rewritten expression calls.
pub fn add_functions(context: &mut Context) {
    for name in [TIME, STEP, HOLD, KEEP, SHORT] {
        let _ = context.add_function(name, Box::new(charge) as Function);
    }
    let _ = context.add_function(MATCHES, Box::new(matches) as Function);
}

fn charge<'b, 'v>(call: &mut FunctionContext<'b, 'v>) -> Outcome<'b, 'v> {
    let value = call.args.swap_remove(0);
    let place = || call.args[0].downcast_ref::<CelInt>().map_or(0, |place| *place.inner());
    match call.name {
        STEP => budget::step(),
        HOLD => budget::hold(place(), size(&*value)),
        KEEP => budget::keep(size(&*value)),
        SHORT if value.downcast_ref::<CelString>().is_some_and(|text| text.inner().len() > LONGEST_DURATION) => {
            budget::exceed(Limit::Duration)
        }
        _ => budget::check_time(),
    }
    Ok(value)
}

fn matches<'b, 'v>(call: &mut FunctionContext<'b, 'v>) -> Outcome<'b, 'v> {
    let operands: Vec<&dyn Val> = call.this.iter().chain(&call.args).map(AsRef::as_ref).collect();
    let texts: Vec<_> = operands.iter().map(|operand| operand.downcast_ref::<CelString>()).collect();
    let found = match texts[..] {
        [Some(text), Some(pattern)] => pattern::is_match(text.inner(), pattern.inner()),
        _ => None,
    };
    let invalid = || ExecutionError::function_error("matches", "it takes a text and a valid pattern");
    found.map(|found| CowVal::owned(CelBool::from(found))).ok_or_else(invalid)
}

pub struct Meter {
    variables: Vec<String>,
    places: i64,
    /// The fields of `self` that the expression reads. `None` if it uses `self` as a whole.
    pub fields: Option<BTreeSet<String>>,
}

impl Meter {
    pub fn new() -> Self {
        Self { variables: vec!["self".into()], places: 0, fields: Some(BTreeSet::new()) }
    }

    /// `None` if the tree is too deep.
    pub fn rewrite(&mut self, node: &mut IdedExpr, depth: u16) -> Option<()> {
        let depth = depth.checked_sub(1)?;
        match &mut node.expr {
            Expr::Call(call) => self.rewrite_call(call, depth)?,
            Expr::Comprehension(inner) => {
                self.charged(HOLD, &mut inner.iter_range, depth)?;
                self.variables.push(inner.iter_var.clone());
                self.rewrite(&mut inner.loop_step, depth)?;
                self.rewrite(&mut inner.loop_cond, depth)?;
                self.wrap(STEP, &mut inner.loop_cond);
                self.variables.pop();
            }
            Expr::List(list) => list.elements.iter_mut().try_for_each(|item| self.charged(HOLD, item, depth))?,
            Expr::Map(MapExpr { entries }) | Expr::Struct(StructExpr { entries, .. }) => {
                for entry in entries {
                    match &mut entry.expr {
                        EntryExpr::MapEntry(entry) => {
                            self.charged(HOLD, &mut entry.key, depth)?;
                            self.charged(HOLD, &mut entry.value, depth)?;
                        }
                        EntryExpr::StructField(field) => self.charged(HOLD, &mut field.value, depth)?,
                    }
                }
            }
            Expr::Select(select) if is_self(&select.operand) => self.reads(&select.field),
            Expr::Select(select) => self.charged(TIME, &mut select.operand, depth)?,
            Expr::Ident(name) if name.trim_start_matches('.') == "self" => self.fields = None,
            Expr::Ident(_) | Expr::Literal(_) | Expr::Unspecified => {}
        }
        Some(())
    }

    fn rewrite_call(&mut self, call: &mut CallExpr, depth: u16) -> Option<()> {
        if call.func_name.trim_start_matches('.') == "matches" {
            call.func_name = MATCHES.into();
        }
        match (call.func_name.as_str(), &mut call.args[..]) {
            // The library appends in place only while the step of `map` or `filter` keeps this shape.
            (operators::ADD, [accumulator, IdedExpr { expr: Expr::List(list), .. }]) if is_accumulator(accumulator) => {
                list.elements.iter_mut().try_for_each(|item| self.charged(KEEP, item, depth.checked_sub(1)?))
            }
            (operators::CONDITIONAL, [condition, then, otherwise]) => {
                self.charged(TIME, condition, depth)?;
                self.rewrite(then, depth)?;
                self.rewrite(otherwise, depth)
            }
            ("duration" | ".duration", [text]) => {
                self.charged(HOLD, text, depth)?;
                self.wrap(SHORT, text);
                Some(())
            }
            (_, arguments) => {
                let mut operands = call.target.as_deref_mut().into_iter().chain(arguments);
                operands.try_for_each(|operand| self.charged(HOLD, operand, depth))
            }
        }
    }

    fn reads(&mut self, field: &str) {
        if let Some(fields) = &mut self.fields {
            fields.insert(field.into());
        }
    }

    fn charged(&mut self, function: &str, node: &mut IdedExpr, depth: u16) -> Option<()> {
        let is_free = function != KEEP && (matches!(node.expr, Expr::Literal(_)) || self.is_other_name(node));
        self.rewrite(node, depth)?;
        if !is_free {
            self.wrap(function, node);
        }
        Some(())
    }

    /// A type, a namespace such as `optional`, or a macro's accumulator, which the library knows by its spelling.
    fn is_other_name(&self, mut node: &IdedExpr) -> bool {
        while let Expr::Select(select) = &node.expr {
            node = &select.operand;
        }
        matches!(&node.expr, Expr::Ident(name)
            if !self.variables.iter().any(|known| known.trim_start_matches('.') == name.trim_start_matches('.')))
    }

    fn wrap(&mut self, function: &str, node: &mut IdedExpr) {
        self.places += 1;
        let args = [std::mem::take(&mut node.expr), Expr::Literal(LiteralValue::Int(self.places.into()))];
        let args = args.map(|expr| IdedExpr { id: node.id, expr }).into();
        node.expr = Expr::Call(CallExpr { func_name: function.into(), target: None, args });
    }
}

fn is_self(node: &IdedExpr) -> bool {
    matches!(&node.expr, Expr::Ident(name) if name == "self")
}

fn is_accumulator(node: &IdedExpr) -> bool {
    matches!(&node.expr, Expr::Ident(name) if name.starts_with('@'))
}
