//! `-f` and `--rules`: files, folders and standard input.

use std::{
    fs::File,
    io::Read,
    path::{Path, PathBuf},
};

use keelson_api::readiness_rule::ReadinessRuleSpec;

use super::{error::CliError, output};
use crate::{
    cluster::{Cluster, ResourceRef, readiness_check},
    manifest::{Document, MOST_BYTES, Manifests, SourceLocation},
    readiness::rules::{CompiledRule, RuleError, Rules},
};

const DEEPEST_FOLDER: usize = 32;

#[derive(clap::Args)]
pub struct Files {
    /// Files, folders of .yaml, .yml and .json files, or - for standard input
    #[arg(short = 'f', long = "filename", value_name = "PATH", required = true, num_args = 1..)]
    pub paths: Vec<PathBuf>,
    /// Read the folders inside folders too
    #[arg(short = 'R', long)]
    pub recursive: bool,
}

impl Files {
    pub fn read(&self) -> Manifests {
        read_paths(&self.paths, self.recursive)
    }
}

pub fn read_paths(paths: &[PathBuf], recursive: bool) -> Manifests {
    let mut manifests = Manifests::default();
    paths.iter().for_each(|path| read_path(path, recursive, &mut manifests));
    manifests
}

fn add_error(path: &Path, message: impl std::fmt::Display, into: &mut Manifests) {
    into.add_error(&SourceLocation { source: path.display().to_string().into(), line: 0 }, message);
}

fn read_path(path: &Path, recursive: bool, into: &mut Manifests) {
    if path == Path::new("-") || !path.is_dir() {
        return read_file(path, into);
    }
    let (mut files, mut skipped) = (Vec::new(), Vec::new());
    if let Err(error) = walk(
        path,
        0,
        &mut |file, depth| if recursive || depth == 0 { files.push(file) } else { skipped.push(file) },
        recursive,
    ) {
        return add_error(path, format_args!("it cannot be read: {error}"), into);
    }
    let hint = if skipped.is_empty() { "" } else { "; pass -R to read the folders in it" };
    if files.is_empty() {
        add_error(path, format_args!("it holds no .yaml, .yml or .json file{hint}"), into);
    } else if let Some(skipped) = skipped.first() {
        output::warn(&format!("{} is not read{hint}", skipped.display()));
    }
    files.iter().for_each(|file| read_file(file, into));
}

/// Without `recursive` it goes one level down, only to say what it would leave out.
fn walk(folder: &Path, depth: usize, found: &mut dyn FnMut(PathBuf, usize), recursive: bool) -> std::io::Result<()> {
    if depth > DEEPEST_FOLDER {
        return Err(std::io::Error::other(format!("folders nest deeper than the limit of {DEEPEST_FOLDER}")));
    }
    let mut entries = folder.read_dir()?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>()?;
    // Hidden files are an editor's, macOS's, or the internal files of a mounted ConfigMap.
    entries.retain(|path| !path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b".")));
    entries.sort();
    for path in entries {
        match path.is_dir() {
            true if recursive => walk(&path, depth + 1, found, recursive)?,
            true if depth == 0 => drop(walk(&path, 1, found, recursive)),
            false if has_manifest_extension(&path) => found(path, depth),
            _ => {}
        }
    }
    Ok(())
}

pub fn has_manifest_extension(path: &Path) -> bool {
    path.extension()
        .is_some_and(|extension| ["yaml", "yml", "json"].iter().any(|known| extension.eq_ignore_ascii_case(known)))
}

fn read_file(path: &Path, into: &mut Manifests) {
    if into.is_full() {
        return;
    }
    let (mut bytes, limit) = (Vec::new(), MOST_BYTES as u64 + 1);
    let (name, read) = match path == Path::new("-") {
        true => ("standard input".into(), std::io::stdin().take(limit).read_to_end(&mut bytes)),
        false => (path.to_string_lossy(), File::open(path).and_then(|file| file.take(limit).read_to_end(&mut bytes))),
    };
    match read {
        Ok(_) => into.read(&name, &bytes),
        Err(error) => add_error(path, format_args!("it cannot be read: {error}"), into),
    }
}

#[derive(clap::Args)]
pub struct RuleFiles {
    /// ReadinessRules that come before the cluster's and Keelson's own
    #[arg(long = "rules", value_name = "FILE")]
    rule_paths: Vec<PathBuf>,
}

impl RuleFiles {
    pub fn read(&self) -> Result<Rules, CliError> {
        let mut manifests = Manifests::default();
        self.rule_paths.iter().for_each(|path| read_path(path, false, &mut manifests));
        let (mut rules, mut errors) = (Rules::default(), manifests.errors);
        for document in &manifests.documents {
            match compile(document) {
                Ok(rule) => rules.0.push(rule.into()),
                Err(why) => errors.push(format!("{}: {why}", document.origin)),
            }
        }
        if errors.is_empty() { Ok(rules) } else { Err(CliError::Usage(errors.join("\n"))) }
    }
}

/// Why a document given to `--rules` is not a usable rule.
#[derive(Debug, thiserror::Error)]
enum RuleFileError {
    #[error("--rules takes only ReadinessRules")]
    OtherKind,
    #[error("rule {name}: spec.{field} is unknown; a rule has group, kind, ready and failed")]
    UnknownField { name: String, field: String },
    #[error("rule {name}: spec: {error}")]
    InvalidSpec { name: String, error: serde_path_to_error::Error<serde_json::Error> },
    #[error("rule {name}: spec.group takes no version")]
    VersionInGroup { name: String },
    #[error("rule {name}: {error}")]
    DoesNotCompile { name: String, error: RuleError },
}

fn compile(document: &Document) -> Result<CompiledRule, RuleFileError> {
    let object = document.object.parsed();
    if object["kind"] != "ReadinessRule" {
        return Err(RuleFileError::OtherKind);
    }
    let name = object["metadata"]["name"].as_str().unwrap_or("unnamed").to_owned();
    let is_unknown = |field: &&String| !["group", "kind", "ready", "failed"].contains(&field.as_str());
    if let Some(field) = object["spec"].as_object().and_then(|spec| spec.keys().find(is_unknown)) {
        return Err(RuleFileError::UnknownField { name, field: field.clone() });
    }
    let spec: ReadinessRuleSpec = serde_path_to_error::deserialize(&object["spec"])
        .map_err(|error| RuleFileError::InvalidSpec { name: name.clone(), error })?;
    if spec.group.contains('/') {
        return Err(RuleFileError::VersionInGroup { name });
    }
    CompiledRule::compile(&name, &spec).into_result().map_err(|error| RuleFileError::DoesNotCompile { name, error })
}

/// The caller's own rules, and then the cluster's if the caller may list them.
pub async fn with_cluster_rules(own: Rules, cluster: &Cluster) -> Result<Rules, CliError> {
    let keelsons_kinds = ResourceRef::new("keelson.dev/v1alpha1", "");
    let is_installed = cluster.probe(&keelsons_kinds);
    match futures::join!(readiness_check::cluster_rules(cluster), is_installed) {
        (Err(error), installed) if error.code() == 403 => {
            if installed.is_ok() {
                output::warn(
                    "you may not list the cluster's ReadinessRules, so only --rules and the built-in rules apply",
                );
            }
            Ok(own)
        }
        (rules, _) => Ok(own.then(&rules?)),
    }
}
