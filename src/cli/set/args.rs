//! The arguments that name a set and its files.

use std::path::PathBuf;

use crate::{
    bundle::set_id::SetId,
    cli::{error::CliError, inputs::Files, options::ClusterOptions},
    cluster::Cluster,
};

#[derive(clap::Args)]
pub struct SetName {
    /// The set's name
    #[arg(value_parser = set_name)]
    pub name: String,
}

/// `set/NAME` is as good as `NAME`, and `bundle/NAME` names a Bundle.
fn set_name(text: &str) -> Result<String, &'static str> {
    let is_label = |part: &str| {
        !part.is_empty()
            && part.trim_matches('-') == part
            && part.bytes().all(|b| matches!(b, b'a'..=b'z' | b'0'..=b'9' | b'-'))
    };
    let text = text.strip_prefix("set/").unwrap_or(text);
    let is_valid = text.strip_prefix("bundle/").map_or(text.len() <= 200, |name| name.len() <= 253)
        && text.trim_start_matches("bundle/").split('.').all(is_label);
    is_valid.then(|| text.into()).ok_or("use lower-case letters, digits, - and ., up to 200")
}

/// Of a set or a Bundle.
pub fn any_id(name: &str, cluster_options: &ClusterOptions, cluster: &Cluster) -> SetId {
    let (bundle, namespace) = (name.strip_prefix("bundle/"), cluster_options.namespace(cluster).into());
    SetId { is_bundle: bundle.is_some(), namespace, name: bundle.unwrap_or(name).into() }
}

/// Of a set that the command may write.
pub fn set_id(name: &str, cluster_options: &ClusterOptions, cluster: &Cluster) -> Result<SetId, CliError> {
    let refusal = "only its controller writes a Bundle's objects; change or delete the Bundle or its sources, or set spec.rollbackOnFailure";
    Some(any_id(name, cluster_options, cluster))
        .filter(|id| !id.is_bundle)
        .ok_or_else(|| CliError::Usage(refusal.into()))
}

#[derive(clap::Args)]
pub struct SetInput {
    /// The set's name. Its inventory is the ConfigMap keelson-set-NAME in the namespace
    #[arg(value_parser = set_name)]
    pub name: Option<String>,
    #[command(flatten)]
    pub files: Files,
    /// Take objects from the sets that own them
    #[arg(long)]
    pub take_over: bool,
}

impl SetInput {
    /// `-f` takes many paths, and so also a name that follows it.
    pub fn take_name_from_paths(&mut self) {
        let paths = &mut self.files.paths;
        let as_name = |(index, path): (usize, &PathBuf)| {
            let is_path =
                (path.exists() && !paths[..index].contains(path)) || crate::cli::inputs::has_manifest_extension(path);
            Some((index, set_name(path.to_str()?).ok().filter(|_| index > 0 && !is_path)?))
        };
        if let (None, [(index, name)]) = (&self.name, &Vec::from_iter(paths.iter().enumerate().filter_map(as_name))[..])
        {
            paths.remove(*index);
            self.name = Some(name.clone());
        }
    }
}

pub fn missing_name(command: &str) -> CliError {
    CliError::Usage(format!("the set needs a name, as in `keelson {command} shop -f manifests/`"))
}
