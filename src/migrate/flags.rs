//! A container's settings, as a Go program would find them in its arguments and environment.

use std::{collections::BTreeMap, time::Duration};

use keelson_api::values::parse_duration;
use serde_json::Value;

use super::{error::SettingError, install::Install, migration::Migration};
use crate::json::{items, text};

pub struct FlagSyntax {
    pub program: &'static str,
    pub variable_prefix: &'static str,
    /// Otherwise the flag does.
    pub variable_wins: bool,
    /// Flags that take no separate value.
    pub switches: &'static [&'static str],
    /// Flags that change nothing which Keelson cares for.
    pub irrelevant: &'static [&'static str],
    /// Flags that decide nothing about when a node goes, so that it is no harm if their value is in a Secret.
    pub harmless: &'static [&'static str],
    pub without_variable: &'static [&'static str],
}

/// By flag: its values in order. One that cannot be seen is `None`.
pub struct Flags(BTreeMap<String, Vec<Option<String>>>);

/// The container's local time.
pub enum LocalZone {
    Unset,
    Named(String),
    /// It comes from something that was not read.
    Hidden,
}

type Environment = BTreeMap<String, Option<String>>;

/// YAML makes a number of `value: 1`, and whoever wrote it meant the text.
fn scalar(value: &Value) -> String {
    if value.is_string() || value.is_null() { text(value).into() } else { value.to_string() }
}

/// `$(NAME)` as a kubelet expands it. `None` if that needs a value which cannot be seen.
fn expand(word: &str, environment: &Environment) -> Option<String> {
    let (mut expanded, mut rest) = (String::new(), word);
    while let Some((before, after)) = rest.split_once('$') {
        let reference = after.strip_prefix('(').and_then(|inner| inner.split_once(')'));
        let known = reference.and_then(|(name, after)| Some((environment.get(name)?, after)));
        expanded += before;
        expanded += known.map_or(Some("$"), |(value, _)| value.as_deref())?;
        rest = known.map_or(after.strip_prefix('$').unwrap_or(after), |(_, after)| after);
    }
    Some(expanded + rest)
}

fn environment(install: Install, objects: &[Value], migration: &mut Migration) -> Environment {
    let data = |reference: &Value| {
        let is_in_namespace = |map: &Value| ["", install.namespace()].contains(&text(&map["metadata"]["namespace"]));
        let is_wanted = |it: &&Value| {
            it["kind"] == "ConfigMap" && it["metadata"]["name"] == reference["name"] && is_in_namespace(it)
        };
        objects.iter().find(is_wanted).map(|map| &map["data"])
    };
    let mut environment = Environment::new();
    for source in items(&install.container["envFrom"]) {
        let Some(data) = data(&source["configMapRef"]) else {
            let name = [&source["configMapRef"], &source["secretRef"]].map(|it| text(&it["name"])).concat();
            migration.only_observe(format!("the variables in {name} (envFrom) were not read"));
            continue;
        };
        let variable =
            |(key, value): (&String, &Value)| (format!("{}{key}", text(&source["prefix"])), Some(scalar(value)));
        environment.extend(data.as_object().into_iter().flatten().map(variable));
    }
    for variable in items(&install.container["env"]) {
        let reference = &variable["valueFrom"]["configMapKeyRef"];
        let value = match variable["valueFrom"].is_null() {
            true => expand(&scalar(&variable["value"]), &environment),
            false => data(reference).and_then(|data| data.get(text(&reference["key"]))).map(scalar),
        };
        environment.insert(text(&variable["name"]).into(), value);
    }
    environment
}

fn local_zone(install: Install, environment: &Environment) -> LocalZone {
    let mut mounts = items(&install.container["volumeMounts"]).iter().map(|mount| text(&mount["mountPath"]));
    match environment.get("TZ") {
        Some(Some(zone)) => LocalZone::Named(if zone.is_empty() { "UTC" } else { zone.trim_start_matches(':') }.into()),
        None if !mounts.any(|path| std::path::Path::new("/etc/localtime").starts_with(path)) => LocalZone::Unset,
        _ => LocalZone::Hidden,
    }
}

fn is_flag(word: &str) -> bool {
    word.strip_prefix('-').is_some_and(|rest| rest.starts_with(|c: char| c == '-' || c.is_alphabetic()))
}

/// What follows the program's name.
fn arguments(container: &Value, program: &str) -> Result<Vec<String>, SettingError> {
    let mut words: Vec<_> = ["command", "args"].iter().flat_map(|part| items(&container[part])).map(scalar).collect();
    if let [_, flag, script] = &words[..]
        && flag.starts_with('-')
        && !flag.starts_with("--")
        && flag.ends_with('c')
        && script.contains(program)
    {
        let is_plain = !script.replace("$(", "").contains(['$', '`', ';', '&']);
        words = shlex::split(script).filter(|_| is_plain).ok_or(SettingError::ShellScript)?;
    }
    let is_shell =
        |word: &String| word.ends_with("/sh") || word.ends_with("bash") || word == "sh" || word.ends_with(".sh");
    if words.first().is_some_and(is_shell) && !words.iter().any(|word| word.rsplit('/').next() == Some(program)) {
        return Err(SettingError::ShellScript);
    }
    let start = words.iter().position(|word| word.starts_with('-')).unwrap_or(words.len());
    Ok(words.split_off(start))
}

impl Flags {
    pub fn read(
        install: Install,
        objects: &[Value],
        syntax: &FlagSyntax,
        migration: &mut Migration,
    ) -> Result<(Self, LocalZone), SettingError> {
        let (environment, mut flags) = (environment(install, objects, migration), BTreeMap::<String, Vec<_>>::new());
        let mut words = arguments(install.container, syntax.program)?.into_iter().peekable();
        while let Some(written) = words.next() {
            let word = expand(&written, &environment);
            let Some(flag) =
                word.as_ref().unwrap_or(&written).strip_prefix('-').map(|flag| flag.trim_start_matches('-'))
            else {
                migration.only_observe("an argument that is no flag");
                continue;
            };
            // What follows the space may be a secret, and the tool itself would not start.
            if let Some((name, _)) = flag.split('=').next().and_then(|name| name.split_once(char::is_whitespace)) {
                return Err(SettingError::SpaceInArgument(name.into()));
            }
            let (name, value) = match flag.split_once('=') {
                Some((name, value)) => (name, word.is_some().then(|| value.into())),
                None if syntax.switches.contains(&flag) => (flag, Some("true".into())),
                // An unknown flag may be a switch, and must not swallow the next.
                None => (
                    flag,
                    words.next_if(|next| !is_flag(next)).map_or(Some(String::new()), |it| expand(&it, &environment)),
                ),
            };
            flags.entry(name.into()).or_default().push(value);
        }
        for (variable, value) in environment.iter().filter(|(_, value)| value.as_deref() != Some("")) {
            let Some(name) =
                variable.strip_prefix(syntax.variable_prefix).map(|name| name.to_lowercase().replace('_', "-"))
            else {
                continue;
            };
            if syntax.without_variable.contains(&&*name) {
                migration.notes.push(format!("not carried over: {variable}: {} does not read it", syntax.program));
                continue;
            }
            if flags.contains_key(&name) && !syntax.irrelevant.contains(&&*name) {
                let winner = if syntax.variable_wins { "variable" } else { "flag" };
                migration.notes.push(format!("note: both --{name} and {variable} are set, and the {winner} counts"));
            }
            if syntax.variable_wins || !flags.contains_key(&name) {
                flags.insert(name, vec![value.clone()]);
            }
        }
        flags.retain(|name, _| !syntax.irrelevant.contains(&&**name));
        for (name, _) in
            flags.extract_if(.., |name, values| values.contains(&None) && !syntax.harmless.contains(&&**name))
        {
            migration.only_observe(format!("--{name} gets its value from something that was not read"));
        }
        Ok((Self(flags), local_zone(install, &environment)))
    }

    pub fn is_given(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    pub fn has_value(&self, name: &str) -> bool {
        self.0.get(name).and_then(|values| values.last()).is_some_and(|value| value.as_deref() != Some(""))
    }

    /// Each of these takes its flag out, so that the unknown ones remain.
    pub fn every(&mut self, name: &str) -> Vec<String> {
        let values = self.0.remove(name).unwrap_or_default().into_iter();
        values.map(|value| value.unwrap_or_else(|| "(secret)".into())).collect()
    }

    pub fn text(&mut self, name: &str) -> Option<String> {
        self.every(name).pop().filter(|value| !value.is_empty())
    }

    pub fn list(&mut self, name: &str) -> Vec<String> {
        let items = self.every(name).join(",");
        items.split(',').map(|item| item.trim().trim_matches('"').to_owned()).filter(|item| !item.is_empty()).collect()
    }

    pub fn parsed<T>(
        &mut self,
        name: &str,
        expected: &'static str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Result<Option<T>, SettingError> {
        let parse = |value: String| {
            parse(&value).ok_or_else(|| SettingError::InvalidValue { flag: name.into(), value, expected })
        };
        self.text(name).map(parse).transpose()
    }

    pub fn switch(&mut self, name: &str) -> Result<bool, SettingError> {
        let parse = |value: &str| match value {
            "1" | "t" | "T" | "true" | "TRUE" | "True" => Some(true),
            "0" | "f" | "F" | "false" | "FALSE" | "False" => Some(false),
            _ => None,
        };
        Ok(self.parsed(name, "true or false", parse)?.unwrap_or(false))
    }

    /// In whole seconds, rounded up. `None` for zero.
    pub fn duration(&mut self, name: &str) -> Result<Option<Duration>, SettingError> {
        let parse = |value: &str| if value == "0" { Some(Duration::ZERO) } else { go_duration(value) };
        let duration = self.parsed(name, "a duration of up to 8760h, such as 90s or 1h30m", parse)?;
        Ok(duration
            .filter(|it| !it.is_zero())
            .map(|it| Duration::from_secs(it.as_secs() + u64::from(it.subsec_nanos() > 0))))
    }

    /// Their values are not shown, since one may be a secret.
    pub fn report_unknown(self, migration: &mut Migration) {
        self.0.keys().for_each(|name| migration.skip_flag(name, "Keelson does not know this setting"));
    }
}

/// Go takes its units in any order, and a fraction on each.
fn go_duration(text: &str) -> Option<Duration> {
    let (mut sum, mut rest) = (Duration::ZERO, text.strip_prefix('+').unwrap_or(text));
    while !rest.is_empty() {
        let unit = rest.find(char::is_alphabetic)?;
        let end = rest[unit..].find(|c: char| !c.is_alphabetic()).map_or(rest.len(), |length| unit + length);
        let number = rest[..unit].strip_suffix('.').unwrap_or(&rest[..unit]);
        sum += parse_duration(&format!("0{}{}", Some(number).filter(|it| !it.is_empty())?, &rest[unit..end])).ok()?;
        rest = &rest[end..];
    }
    parse_duration(&format!("{}ns", sum.as_nanos())).ok()
}
