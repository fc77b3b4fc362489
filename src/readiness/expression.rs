//! CEL, bounded. The library has no cost limit, so each loop step and each value that is built is routed through a
//! function that charges for it.

use std::{
    cell::Cell,
    collections::HashMap,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
    time::{Duration, Instant},
};

use cel::{
    Context, ExecutionError, IdedExpr, Value as Cel,
    common::ast::{CallExpr, EntryExpr, Expr},
};
use serde_json::Value;

pub const LONGEST: usize = 4096;
const DEEPEST: u16 = 48;
/// A unit is a loop step, a value, or 64 bytes of text.
const BUDGET: usize = 100_000;
/// For what is slow without being large, such as a regular expression in a loop.
const DEADLINE: Duration = Duration::from_secs(1);
/// Reserved, not used: only the pages that a parse touches count.
const PARSER_STACK: usize = 256 << 20;
const CHARGE: &str = "keelson_charge";

thread_local! {
    /// What is left, and until when, while an expression runs.
    static REMAINING: Cell<Option<(usize, Instant)>> = const { Cell::new(None) };
}

/// While this is true a panic is the library's, on a user's expression, and must not end the process.
pub fn is_running() -> bool {
    REMAINING.get().is_some()
}

fn guarded<T>(work: impl FnOnce() -> T) -> Option<T> {
    REMAINING.set(Some((BUDGET, Instant::now() + DEADLINE)));
    let outcome = catch_unwind(AssertUnwindSafe(work));
    REMAINING.set(None);
    outcome.ok()
}

#[derive(Debug)]
pub struct Expression(IdedExpr);

#[derive(Debug, thiserror::Error)]
pub enum CompileError {
    #[error("it is longer than the limit of {LONGEST} bytes")]
    TooLong,
    #[error("it nests deeper than the limit of {DEEPEST}")]
    TooDeep,
    #[error("at column {column}: {message}")]
    Syntax { column: isize, message: String },
    /// The parser gave up without saying where.
    #[error("it is not valid CEL")]
    Invalid,
    #[error("the parser's thread cannot start: {0}")]
    Thread(#[from] std::io::Error),
}

/// No variant quotes the object, which may be a Secret.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum EvalError {
    #[error("it reads a field that the object does not have")]
    MissingField,
    #[error("it takes more than the limit of 100,000 steps or 1s")]
    OverBudget,
    #[error("it must give true or false")]
    NotBoolean,
    #[error("`{0}` is unknown; the object is `self`")]
    UnknownName(String),
    #[error("{0}")]
    NoSuchOverload(String),
    #[error("an operator or a function cannot take the value that it was given")]
    InvalidOperand,
}

impl Expression {
    pub fn compile(source: &str) -> Result<Self, CompileError> {
        if source.len() > LONGEST {
            return Err(CompileError::TooLong);
        }
        // The parser recurses once per operator of a chain, whatever its depth limit, so it gets a stack to match.
        let source = source.to_owned();
        let parser = std::thread::Builder::new().stack_size(PARSER_STACK).spawn(move || Self::parse(&source));
        parser?.join().map_err(|_| CompileError::Invalid)?
    }

    fn parse(source: &str) -> Result<Self, CompileError> {
        let parser = cel::parser::Parser::new().max_recursion_depth(DEEPEST).enable_optional_syntax(true);
        let mut tree = guarded(|| parser.parse(source)).ok_or(CompileError::Invalid)?.map_err(|errors| {
            errors.errors.first().map_or(CompileError::Invalid, |error| CompileError::Syntax {
                column: error.pos.1,
                message: crate::text::clip(&error.msg, 200),
            })
        })?;
        meter(&mut tree, DEEPEST).ok_or(CompileError::TooDeep)?;
        Ok(Self(tree))
    }

    pub fn evaluate(&self, object: &Value) -> Result<bool, EvalError> {
        let outcome = guarded(|| {
            let mut context = Context::default();
            let _ = context.add_function(CHARGE, charge);
            context.add_variable_from_value("self", to_cel(object));
            (context.resolve(&self.0), REMAINING.get().is_some_and(|(left, _)| left == 0))
        });
        match outcome {
            Some((_, true)) => Err(EvalError::OverBudget),
            Some((Ok(Cel::Bool(holds)), _)) => Ok(holds),
            Some((Ok(_), _)) => Err(EvalError::NotBoolean),
            Some((Err(ExecutionError::NoSuchKey(_) | ExecutionError::IndexOutOfBounds(_)), _)) => {
                Err(EvalError::MissingField)
            }
            Some((Err(ExecutionError::UndeclaredReference(name)), _)) => Err(EvalError::UnknownName(name.to_string())),
            Some((Err(ExecutionError::NoSuchOverload(overload)), _)) => {
                Err(EvalError::NoSuchOverload(overload.to_string()))
            }
            Some((Err(_), _)) | None => Err(EvalError::InvalidOperand),
        }
    }
}

fn charge(value: Cel) -> Result<Cel, ExecutionError> {
    let (left, deadline) = REMAINING.get().unwrap_or((0, Instant::now()));
    let left = if Instant::now() < deadline { left.saturating_sub(size(&value)) } else { 0 };
    REMAINING.set(Some((left, deadline)));
    if left == 0 { Err(ExecutionError::function_error(CHARGE, "over budget")) } else { Ok(value) }
}

fn size(value: &Cel) -> usize {
    1 + match value {
        Cel::List(list) => list.iter().map(size).sum(),
        Cel::Map(map) => map.map.values().map(size).sum(),
        Cel::String(text) => text.len() / 64,
        Cel::Bytes(bytes) => bytes.len() / 64,
        _ => 0,
    }
}

/// Inserts the charges. `None` if the tree is too deep.
fn meter(node: &mut IdedExpr, depth: u16) -> Option<()> {
    let depth = depth.checked_sub(1)?;
    let (mut free, mut charged): (Vec<&mut IdedExpr>, Vec<&mut IdedExpr>) = (Vec::new(), Vec::new());
    match &mut node.expr {
        Expr::Call(call) => {
            free.extend(call.target.as_deref_mut());
            for argument in &mut call.args {
                // A macro's accumulator holds only what has been paid for.
                let is_accumulator = matches!(&argument.expr, Expr::Ident(name) if name.starts_with('@'));
                if call.func_name == "_+_" && !is_accumulator { &mut charged } else { &mut free }.push(argument);
            }
        }
        Expr::Comprehension(inner) => {
            let inner = &mut **inner;
            free.extend([&mut inner.iter_range, &mut inner.accu_init, &mut inner.loop_step, &mut inner.result]);
            charged.push(&mut inner.loop_cond);
        }
        Expr::List(list) => charged.extend(&mut list.elements),
        Expr::Map(cel::common::ast::MapExpr { entries })
        | Expr::Struct(cel::common::ast::StructExpr { entries, .. }) => {
            for entry in entries {
                match &mut entry.expr {
                    EntryExpr::MapEntry(entry) => charged.extend([&mut entry.key, &mut entry.value]),
                    EntryExpr::StructField(field) => charged.push(&mut field.value),
                }
            }
        }
        Expr::Select(select) => free.push(&mut select.operand),
        Expr::Ident(_) | Expr::Literal(_) | Expr::Unspecified => {}
    }
    for child in free {
        meter(child, depth)?;
    }
    for child in charged {
        meter(child, depth)?;
        let inner = IdedExpr { id: child.id, expr: std::mem::take(&mut child.expr) };
        child.expr = Expr::Call(CallExpr { func_name: CHARGE.into(), target: None, args: vec![inner] });
    }
    Some(())
}

/// Whole numbers become `int`, as they do in Kubernetes' own CEL.
fn to_cel(value: &Value) -> Cel {
    match value {
        Value::Null => Cel::Null,
        Value::Bool(holds) => Cel::Bool(*holds),
        Value::Number(number) => {
            number.as_i64().map_or_else(|| Cel::Float(number.as_f64().unwrap_or_default()), Cel::Int)
        }
        Value::String(text) => text.as_str().into(),
        Value::Array(list) => Cel::List(Arc::new(list.iter().map(to_cel).collect())),
        Value::Object(map) => {
            map.iter().map(|(key, value)| (key.clone(), to_cel(value))).collect::<HashMap<_, _>>().into()
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn evaluate(source: &str) -> Result<bool, EvalError> {
        let object = json!({"n": 2, "secret": "hunter2", "list": Vec::from_iter(0..300), "c": [{"type": "Ready"}]});
        Expression::compile(source).unwrap().evaluate(&object)
    }

    #[test]
    fn metering_changes_no_result() {
        for source in [
            "self.n + 1 == 3",
            "self.c.exists(c, c.type == 'Ready') && !has(self.absent)",
            "self.list.filter(x, x % 2 == 0).map(x, x + 1).size() == 150",
            "self.?absent.orValue(1) in [1, 2] && {'a': self.n}['a'] == 2",
            "self.secret.matches('^h') && timestamp('2027-01-01T00:00:00Z') + duration('1h') > timestamp('2027-01-01T00:00:00Z')",
        ] {
            assert_eq!(evaluate(source), Ok(true), "{source}");
        }
        assert_eq!(evaluate("self.status.phase == 'Ready'"), Err(EvalError::MissingField));
    }

    #[test]
    fn runaway_loops_and_values_are_stopped() {
        let doubling = format!("[self.secret]{}.size() > 0", ".map(a, a + a + a + a + a + a + a + a)".repeat(14));
        let nesting = format!("[self.list]{}.size() > 0", ".map(a, [a, a, a, a, a, a, a, a])".repeat(14));
        for source in ["self.list.all(a, self.list.all(b, self.list.all(c, true))) || true", &doubling, &nesting] {
            assert_eq!(evaluate(source), Err(EvalError::OverBudget), "{source}");
        }
    }

    #[test]
    fn what_is_too_long_too_deep_or_not_cel_is_refused() {
        let deep = [
            format!("{}1{}", "(".repeat(1000), ")".repeat(1000)),
            format!("1{}", "+1".repeat(2000)),
            format!("a{}", ".a".repeat(2000)),
        ];
        for source in deep.iter().map(String::as_str).chain(["", "self.", &"1".repeat(5000)]) {
            assert!(Expression::compile(source).is_err(), "{}", crate::text::clip(source, 30));
        }
    }

    #[test]
    fn an_error_never_quotes_the_object() {
        for source in
            ["self.secret > 1", "int(self.secret) > 0", "self.secret", "self.n[self.secret]", "self.secret + 1 == 2"]
        {
            assert!(!format!("{:?}", evaluate(source).unwrap_err()).contains("hunter2"), "{source}");
        }
    }
}
