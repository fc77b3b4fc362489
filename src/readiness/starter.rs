//! Writes a ReadinessRule for a person to start from, out of what an object's status holds now.

use serde_json::Value;

use super::{
    conditions,
    conventions::is_bookkeeping,
    fields::PHASES,
    kinds::group_and_kind,
    words::{is_past, mentions},
};
use crate::{json::text, text::one_line};

const MOST_FIELDS: usize = 4;
const LONGEST_TEXT: usize = 63;

/// YAML that `--rules` takes. `None` if the object has no kind, or no status to write a rule about.
pub fn starter_rule(object: &Value) -> Option<String> {
    let (group, kind) = group_and_kind(object);
    let is_group = group.len() <= 189 && group.chars().all(|c| matches!(c, 'a'..='z' | '0'..='9' | '-' | '.'));
    if !is_group || !is_identifier(kind) || object["status"].is_null() {
        return None;
    }
    let mut tests = condition_tests(object);
    add_field_tests("self.status", "status", &object["status"], 3, &mut tests);
    tests.sort_by_key(|(rank, _)| *rank);
    let mut tests = tests.into_iter().map(|(_, test)| test).take(MOST_FIELDS);

    let mut ready = tests.next().unwrap_or_else(|| "has(self.status)".into());
    if object["status"]["observedGeneration"].is_i64() && object["metadata"]["generation"].is_i64() {
        ready = format!("self.status.observedGeneration == self.metadata.generation &&\n    {ready}");
    }
    let others: String = tests.map(|test| format!("  # Also true now: {test}\n")).collect();
    let name = format!("{}.{group}", kind.to_lowercase().replace('_', "-"));
    Some(format!(
        "# A rule to start from for {}. Pass it as --rules, or apply it.\n\
         apiVersion: {}/v1alpha1\nkind: ReadinessRule\nmetadata:\n  name: {:?}\nspec:\n  group: {group:?}\n  kind: {kind:?}\n  \
         # This describes the object as it is now. Change it to what a ready one has.\n  ready: >-\n    {ready}\n{others}",
        format!("{kind}.{group}").trim_end_matches('.'),
        keelson_api::GROUP,
        name.trim_end_matches('.'),
    ))
}

fn is_identifier(name: &str) -> bool {
    name.len() <= LONGEST_TEXT
        && name.starts_with(|c: char| c.is_ascii_alphabetic())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

/// A CEL string, if the text is short and safe on a terminal and in YAML.
fn quoted(text: &str) -> Option<String> {
    let is_plain = text.len() <= LONGEST_TEXT && text.is_ascii() && one_line(text) == text;
    is_plain.then(|| format!("'{}'", text.replace('\\', "\\\\").replace('\'', "\\'")))
}

fn condition_tests(object: &Value) -> Vec<(u8, String)> {
    let list = &object["status"]["conditions"];
    let test = |condition: &Value| {
        let (name, status) = (quoted(condition["type"].as_str()?)?, quoted(condition["status"].as_str()?)?);
        let rank = if conditions::find_true(object, text(&condition["type"])).is_some() { 1 } else { 2 };
        Some((rank, format!("self.status.conditions.exists(c, c.type == {name} && c.status == {status})")))
    };
    crate::json::items(list).iter().take(16).filter_map(test).collect()
}

/// Each test has a rank, lowest for the field that is likeliest to tell.
fn add_field_tests(path: &str, key: &str, value: &Value, depth: u8, tests: &mut Vec<(u8, String)>) {
    let is_phase = mentions(key, PHASES);
    let test = match value {
        Value::Object(fields) if depth > 0 => {
            for (key, value) in fields.iter().filter(|(key, _)| !is_past(key) && *key != "observedGeneration") {
                let is_field = is_identifier(key) && !["true", "false", "null", "in"].contains(&key.as_str());
                let step = if is_field { Some(format!(".{key}")) } else { quoted(key).map(|key| format!("[{key}]")) };
                if let Some(step) = step {
                    add_field_tests(&format!("{path}{step}"), key, value, depth - 1, tests);
                }
            }
            return;
        }
        // Only what looks like a phase is quoted, since other text may be a credential.
        Value::String(word) if is_phase || (word.len() <= 16 && word.chars().all(|c| c.is_ascii_alphabetic())) => {
            quoted(word).map(|word| (3, format!("{path} == {word}")))
        }
        Value::String(word) if !word.is_empty() => Some((6, format!("{path} != ''"))),
        Value::Bool(holds) => Some((2, format!("{path} == {holds}"))),
        Value::Number(number) => number.as_i64().map(|number| (4, format!("{path} == {number}"))),
        Value::Array(list) if !list.is_empty() => Some((5, format!("size({path}) > 0"))),
        _ => None,
    };
    tests.extend(test.map(|(rank, test)| match () {
        () if is_phase && rank < 5 => (0, test),
        () if is_bookkeeping(key) => (7, test),
        () => (rank, test),
    }));
}

#[cfg(test)]
mod tests {
    use keelson_api::ReadinessRule;
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::readiness::{
        State, judge,
        rules::{CompiledRule, Rules},
    };

    #[test]
    fn it_picks_the_field_that_is_likeliest_to_tell_and_quotes_no_credential() {
        let status = json!({"observedGeneration": 2, "apiToken": "s3cr3t-t0ken", "engine": {"state": 1}});
        let object =
            json!({"apiVersion": "example.com/v1", "kind": "Widget", "metadata": {"generation": 2}, "status": status});
        let rule = starter_rule(&object).unwrap();
        assert!(rule.contains("self.metadata.generation &&\n    self.status.engine.state == 1\n"), "{rule}");
        assert!(!rule.contains("s3cr3t"), "{rule}");
        assert_eq!(starter_rule(&json!({"apiVersion": "example.com/v1", "kind": "Widget"})), None);
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn it_compiles_and_is_true_of_its_object(
            part in crate::testing::any_json(),
            key in "in|if|null|as|namespace|state|[ -~é\n]{0,6}",
            word in "[ -~\u{1b}\u{202e}\n]{0,6}",
            kind in "Widget|No|Null",
            shape in 0..4usize,
        ) {
            let shapes = [json!({&key: part}), json!({&key: {"state": word}}), json!({"conditions": [{"type": key, "status": word}]}), json!([part])];
            let object = json!({"apiVersion": "example.com/v1", "kind": kind, "status": shapes[shape]});
            let yaml = starter_rule(&object).unwrap();
            prop_assert!(yaml.lines().all(|line| one_line(line) == line), "{yaml}");
            let rule: ReadinessRule = serde_saphyr::from_str(&yaml).unwrap();
            let verdict = judge(&object, &Rules(vec![CompiledRule::compile("r", &rule.spec).into()]));
            prop_assert!(verdict.state == State::Ready && verdict.is_from_user_rule(), "{yaml}{verdict:?}");
        }
    }
}
