//! CEL, bounded in time and memory. The library has no limits of its own, so an expression is rewritten to keep count.

mod budget;
mod meter;
mod pattern;
mod values;

use std::{
    collections::BTreeSet,
    sync::{Arc, LazyLock},
    time::Duration,
};

use cel::{Context, Env, ExecutionError, IdedExpr, Value as Cel, parser::PrattParser};
use serde_json::Value;

pub use self::budget::is_running;
use self::{budget::Limit, meter::Meter};

pub const LONGEST: usize = 4096;
const DEEPEST: u16 = 48;
/// Reserved, not used: only the pages that are touched count.
const STACK: usize = 64 << 20;

static STANDARD_LIBRARY: LazyLock<Arc<Env>> = LazyLock::new(|| Arc::new(Env::stdlib()));

#[derive(Debug)]
pub struct Expression {
    tree: IdedExpr,
    /// The object's fields that it reads, or `None` for all.
    fields: Option<BTreeSet<String>>,
}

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
    #[error(transparent)]
    TooCostly(Limit),
    #[error("it must give true or false")]
    NotBoolean,
    #[error("`{0}` is unknown; the object is `self`")]
    UnknownName(String),
    #[error("{0}")]
    NoSuchOverload(String),
    #[error("an operator or a function cannot take the value that it was given")]
    InvalidOperand,
    #[error("its thread cannot start: {0}")]
    Thread(std::io::ErrorKind),
}

/// The library recurses with large frames, and a chain of operators makes a tree as deep as the chain is long.
fn on_large_stack<T: Send>(work: impl FnOnce() -> T + Send) -> std::io::Result<T> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().stack_size(STACK).spawn_scoped(scope, work)?;
        Ok(thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}

impl Expression {
    pub fn compile(source: &str) -> Result<Self, CompileError> {
        if source.len() > LONGEST {
            return Err(CompileError::TooLong);
        }
        on_large_stack(|| Self::parse(source))?
    }

    fn parse(source: &str) -> Result<Self, CompileError> {
        // The library's default parser is many times slower, and a Bundle can have 64 long expressions.
        let parser = PrattParser::new().max_recursion_depth(DEEPEST).enable_optional_syntax(true);
        let parsed = budget::within(budget::DEADLINE, || parser.parse(source)).map_err(|_| CompileError::Invalid)?;
        // The parser lists first the errors that have no position, such as that there are too many.
        let mut tree = parsed.map_err(|failure| match failure.errors.iter().find(|error| error.pos.1 > 0) {
            _ if failure.errors.iter().any(|error| error.msg.contains("recursion limit")) => CompileError::TooDeep,
            Some(error) => CompileError::Syntax { column: error.pos.1, message: crate::text::clip(&error.msg, 200) },
            None => CompileError::Invalid,
        })?;
        let mut meter = Meter::new();
        meter.rewrite(&mut tree, DEEPEST).ok_or(CompileError::TooDeep)?;
        Ok(Self { tree, fields: meter.fields })
    }

    pub fn evaluate(&self, object: &Value) -> Result<bool, EvalError> {
        self.evaluate_within(budget::DEADLINE, object)
    }

    fn evaluate_within(&self, time: Duration, object: &Value) -> Result<bool, EvalError> {
        on_large_stack(|| self.run(time, object)).map_err(|error| EvalError::Thread(error.kind()))?
    }

    fn run(&self, time: Duration, object: &Value) -> Result<bool, EvalError> {
        let is_read = |(key, _): &(&String, &Value)| self.fields.as_ref().is_none_or(|fields| fields.contains(*key));
        let outcome = budget::within(time, || {
            let mut context = Context::with_env(STANDARD_LIBRARY.clone());
            meter::add_functions(&mut context);
            let fields = object.as_object().into_iter().flatten().filter(is_read).collect();
            context.add_variable_as_val("self", values::from_fields(fields));
            context.resolve(&self.tree)
        });
        match outcome.map_err(|limit| limit.map_or(EvalError::InvalidOperand, EvalError::TooCostly))? {
            Ok(Cel::Bool(holds)) => Ok(holds),
            Ok(_) => Err(EvalError::NotBoolean),
            Err(ExecutionError::NoSuchKey(_) | ExecutionError::IndexOutOfBounds(_)) => Err(EvalError::MissingField),
            Err(ExecutionError::UndeclaredReference(name)) => Err(EvalError::UnknownName(name.to_string())),
            Err(ExecutionError::NoSuchOverload(overload)) => Err(EvalError::NoSuchOverload(overload.to_string())),
            Err(_) => Err(EvalError::InvalidOperand),
        }
    }
}

#[cfg(test)]
mod tests;
