use proptest::prelude::*;
use serde_json::json;

use super::*;

/// No test depends on how fast the machine is.
const AMPLE: Duration = Duration::from_secs(3600);

fn object() -> Value {
    let mut random = fastrand::Rng::with_seed(1);
    json!({
        "n": 2, "secret": "hunter2", "list": Vec::from_iter(0..300), "c": [{"type": "Ready"}], "none": null, "half": 0.5,
        "text": String::from_iter((0..400_000).map(|_| if random.bool() { 'a' } else { 'b' })),
    })
}

fn evaluate(source: &str) -> Result<bool, EvalError> {
    Expression::compile(source).unwrap().evaluate_within(AMPLE, &object())
}

#[test]
fn metering_changes_no_result() {
    for source in [
        "self.n + 1 == 3 && self.half < 1.0 && self.none == null && -self.n == -2",
        "self.c.exists(c, c.type == 'Ready') && !has(self.absent) && has(self.c[0].type) && 'n' in self",
        "self.list.filter(x, x % 2 == 0).map(x, x + 1).size() == 150 && self.list.map(x, x < 2, x) == [0, 1]",
        "self.list.exists_one(x, x == 7) && self.c.all(self, self.type == 'Ready')",
        "self.?absent.orValue(1) in [1, 2] && {'a': self.n}['a'] == 2 && optional.of(self.n).hasValue()",
        "type(self.n) == int && type(duration('1s')) == google.protobuf.Duration",
        "(self.absent == 1 || true) && (self.n > 1 ? self.secret : 'x').startsWith('h')",
        "self.secret.matches('^h') && matches(self.secret, '(?i)^[\\\\w-]{1,63}$') && 'é b'.matches('\\\\bb')",
        "timestamp('2027-01-01T00:00:00Z') + duration('1h') > timestamp('2027-01-01T00:00:00Z')",
        // Large, but each is linear or holds one value at a time.
        "!self.text.matches('error|fail') && self.list.all(i, size(self.text + 'x') > i)",
        "self.list.all(a, a in self.list)",
    ] {
        assert_eq!(evaluate(source), Ok(true), "{source}");
    }
    assert_eq!(evaluate("self.status.phase == 'Ready'"), Err(EvalError::MissingField));
}

#[test]
fn each_kind_of_excess_is_stopped_by_its_limit() {
    let grown = |start: &str, step: &str| format!("{start}{}.size() > 0", step.repeat(14));
    let kept_errors = format!("{}true{}", "[self.text, self.text, self.text] - 1 == 0 || (".repeat(20), ")".repeat(20));
    for (source, limit) in [
        ("self.list.all(a, self.list.all(b, self.list.all(c, true))) || true".into(), Limit::Steps),
        (grown("[self.secret]", ".map(a, a + a + a + a + a + a + a + a)"), Limit::Memory),
        (grown("[b'ab']", ".map(a, a + a + a + a + a + a + a + a)"), Limit::Memory),
        (grown("[self.list]", ".map(a, [a, a, a, a, a, a, a, a])"), Limit::Memory),
        (grown("[self.list]", ".map(a, optional.of({1: a, 2: a, 3: a, 4: a}))"), Limit::Memory),
        ("self.list.map(i, {self.text + 'x': 1}).size() > 0".into(), Limit::Memory),
        (format!("self.list.map(i, self.list.map(j, '{}')).size() > 0", "x".repeat(4000)), Limit::Memory),
        ("duration(self.text) > duration('1s')".into(), Limit::Duration),
        (kept_errors, Limit::Memory),
        ("self.list.all(i, !self.text.matches('(a|b)*a(a|b){200}c'))".into(), Limit::PatternSteps),
        ("'a'.matches('((a{100}){100}){100}') || true".into(), Limit::PatternSize),
        (".matches('a', self.text)".into(), Limit::PatternSize),
        (format!("'a'.matches(r'(?i){}')", r"[\s\S]".repeat(100)), Limit::PatternClasses),
    ] {
        assert_eq!(evaluate(&source), Err(EvalError::TooCostly(limit)), "{}", crate::text::clip(&source, 80));
    }
}

#[test]
fn the_deadline_holds_outside_loops_too() {
    for source in ["self.text.contains('c')", "self.list == self.list", "'a'.matches('a')"] {
        let evaluate = || Expression::compile(source).unwrap().evaluate_within(Duration::ZERO, &object());
        assert_eq!(evaluate(), Err(EvalError::TooCostly(Limit::Time)), "{source}");
    }
}

#[test]
fn only_the_fields_that_are_read_count_against_the_memory() {
    let object = json!({"spec": vec![json!({"a": 0}); 120_000], "status": {"ok": true}});
    let evaluate = |source| Expression::compile(source).unwrap().evaluate_within(AMPLE, &object);
    assert_eq!(evaluate("self.status.ok"), Ok(true));
    assert_eq!(evaluate("has(self.spec)"), Err(EvalError::TooCostly(Limit::Memory)));
}

#[test]
fn what_is_too_long_too_deep_or_not_cel_is_refused() {
    let deep = [
        format!("{}1{}", "[".repeat(1000), "]".repeat(1000)),
        format!("{}1{}", "(1+".repeat(1000), ")".repeat(1000)),
        format!("1{}", "+1".repeat(2000)),
        format!("a{}", ".a".repeat(2000)),
        "(".repeat(4096),
    ];
    for source in deep.iter().map(String::as_str).chain(["", "self.", "@hold(1)", &"1".repeat(5000)]) {
        assert!(Expression::compile(source).is_err(), "{}", crate::text::clip(source, 30));
    }
}

#[test]
fn the_deepest_expressions_fit_the_stack() {
    for (before, after) in [("dyn(", ")"), ("[", "]"), ("self.c.map(a, ", ")"), ("self.c.all(a, ", ")"), ("", " + 1")] {
        let nested = |depth| Expression::compile(&format!("{}self.n{}", before.repeat(depth), after.repeat(depth)));
        let deepest = (1..100).map_while(|depth| nested(depth).ok()).last().unwrap();
        assert!(deepest.evaluate_within(AMPLE, &object()).is_err(), "{before}{after}");
    }
}

#[test]
fn an_error_never_quotes_the_object() {
    for source in [
        "self.secret > 1",
        "int(self.secret) > 0",
        "self.secret",
        "self.n[self.secret]",
        "self.secret + 1 == 2",
        "'a'.matches(self.secret + '(')",
    ] {
        assert!(!format!("{:?}", evaluate(source).unwrap_err()).contains("hunter2"), "{source}");
    }
}

proptest! {
    #![proptest_config(crate::testing::seeded())]

    #[test]
    fn matches_agrees_with_the_library(
        pattern in r"(a|b|é|\.|\^|\$|\*|\+|\||\\b|\\B|\(\?-u:\\B\)|\\d|\(a\|b\)|\[\^a\]|\(\?i\)|\(\?m\)){0,5}",
        text in "[abAé1 \n]{0,6}",
    ) {
        let source = format!("{text:?}.matches({pattern:?})");
        let theirs = Context::default().resolve(&cel::parser::Parser::new().parse(&source).unwrap());
        let ours = Expression::compile(&source).unwrap().evaluate_within(AMPLE, &json!({}));
        prop_assert_eq!(ours.ok().map(Cel::Bool), theirs.ok());
    }
}
