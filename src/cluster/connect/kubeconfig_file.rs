//! Reads one kubeconfig file. kube's reader refuses a repeated key, and its errors quote lines that hold tokens.

use std::path::{MAIN_SEPARATOR, Path};

use kube::config::Kubeconfig;
use serde_json::Value;
use serde_saphyr::{DuplicateKeyPolicy, Location, Options};

use super::error::{FileFault, KubeconfigError};

pub fn parse(path: &Path, bytes: &[u8]) -> Result<Kubeconfig, KubeconfigError> {
    let invalid = |(fault, location): (FileFault, Option<Location>)| {
        let place = location.map(|at| format!(":{}:{}", at.line(), at.column())).unwrap_or_default();
        KubeconfigError::InvalidFile(format!("{}{place}", path.display()), fault)
    };
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    if is_malformed {
        return Err(invalid((FileFault::Encoding, None)));
    }
    let merged = documents(&text).map_err(invalid)?.into_iter().try_fold(Kubeconfig::default(), Kubeconfig::merge);
    let mut config = merged.map_err(|_| invalid((FileFault::MixedDocuments, None)))?;
    resolve_paths(&mut config, path.parent().unwrap_or(Path::new("")));
    Ok(config)
}

fn documents(text: &str) -> Result<Vec<Kubeconfig>, (FileFault, Option<Location>)> {
    let location = match serde_saphyr::from_multiple(text) {
        Ok(documents) => return Ok(documents),
        Err(error) if matches!(error.without_snippet(), serde_saphyr::Error::DuplicateMappingKey { .. }) => None,
        Err(error) => error.location(),
    };
    // kube's types refuse a repeated key whatever the parser allows, so the last one is chosen before they see it.
    let mut options = Options::default();
    options.duplicate_keys = DuplicateKeyPolicy::LastWins;
    let values: Vec<Value> =
        serde_saphyr::from_multiple_with_options(text, options).map_err(|error| (FileFault::Yaml, error.location()))?;
    serde_json::from_value(values.into()).map_err(|_| (FileFault::Field, location))
}

fn resolve_paths(config: &mut Kubeconfig, folder: &Path) {
    let resolve = |path: &mut String| *path = folder.join(&*path).to_string_lossy().into_owned();
    let clusters = config.clusters.iter_mut().filter_map(|named| named.cluster.as_mut());
    clusters.filter_map(|cluster| cluster.certificate_authority.as_mut()).filter(|it| !it.is_empty()).for_each(resolve);
    for user in config.auth_infos.iter_mut().filter_map(|named| named.auth_info.as_mut()) {
        // A command with no separator is looked up in PATH.
        let command = user.exec.as_mut().and_then(|it| it.command.as_mut()).filter(|it| it.contains(MAIN_SEPARATOR));
        let paths = [user.client_certificate.as_mut(), user.client_key.as_mut(), user.token_file.as_mut(), command];
        paths.into_iter().flatten().filter(|it| !it.is_empty()).for_each(resolve);
    }
}

#[test]
fn an_error_names_the_place_and_the_fault_and_quotes_nothing() {
    for (rest, place, fault) in [
        (&b"    as: \"a\" s3cret\n"[..], "a/config:5:", "it is not valid YAML"),
        (b"    as: *s3cret\n", "a/config:5:", "it is not valid YAML"),
        (b"    exec: s3cret\n", "a/config:5:", "a field is missing"),
        (b"    exec: {interactiveMode: s3cret}\n", "a/config:5:", "a field is missing"),
        (b"    token: s3cret\n    exec: s3cret\n", "a/config: ", "a field is missing"),
        (b"    as: \xff\n", "a/config: ", "it is not UTF-8"),
    ] {
        let text = [b"users:\n- name: a\n  user:\n    token: s3cret\n", rest].concat();
        let error = parse(Path::new("a/config"), &text).unwrap_err().to_string();
        assert!(error.starts_with(place) && error.contains(fault) && !error.contains("s3cret"), "{error}");
    }
}

#[test]
fn paths_are_relative_to_the_file_in_either_encoding() {
    let text = "\u{feff}clusters: [{name: a, cluster: {certificate-authority: ca}}]\nusers:\n\
        - {name: a, user: {client-certificate: /crt, client-key: key, tokenFile: '', exec: {command: bin/x}}}\n\
        - {name: b, user: {exec: {command: aws}}}\n";
    for bytes in [Vec::from(text), text.encode_utf16().flat_map(u16::to_le_bytes).collect()] {
        let config = serde_json::json!(parse(Path::new("/k/config"), &bytes).unwrap());
        let (first, second) = (&config["users"][0]["user"], &config["users"][1]["user"]);
        assert_eq!(config["clusters"][0]["cluster"]["certificate-authority"], "/k/ca");
        assert_eq!([&first["client-certificate"], &first["client-key"], &first["tokenFile"]], ["/crt", "/k/key", ""]);
        assert_eq!([&first["exec"]["command"], &second["exec"]["command"]], ["/k/bin/x", "aws"]);
    }
}
