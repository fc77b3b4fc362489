//! What the crates may depend on.

use std::{collections::BTreeSet, process::Command};

use keelson_testbed::{process::output_of, repository};

use crate::support::assert_none;

const LICENCES: [&str; 10] = [
    "MIT",
    "Apache-2.0",
    "BSD-2-Clause",
    "BSD-3-Clause",
    "ISC",
    "Unicode-3.0",
    "Zlib",
    "CC0-1.0",
    "Unlicense",
    "CDLA-Permissive-2.0",
];

const CLIENTS_AND_RUNTIMES: [&str; 4] = ["tokio", "hyper", "kube-client", "kube-runtime"];

/// A line for each crate that is built into the package.
fn cargo_tree(package: &str, format: &str) -> String {
    let mut tree = Command::new(env!("CARGO"));
    tree.current_dir(repository()).args(["tree", "--locked", "--edges=normal", "--prefix=none"]);
    output_of(tree.args(["--package", package, "--format", format])).unwrap()
}

#[test]
fn every_dependency_has_a_permissive_licence() {
    let offers_one = |choice: &str| choice.split([' ', '/', '(', ')']).any(|licence| LICENCES.contains(&licence));
    let is_permissive = |line: &str| line.split('|').nth(1).unwrap().split(" AND ").all(offers_one);
    let tree = cargo_tree("keelson", "{p}|{l}|");
    assert_none(tree.lines().filter(|line| !is_permissive(line)).map(String::from));
}

#[test]
fn the_api_crate_depends_on_no_client_and_no_runtime() {
    let tree = cargo_tree("keelson-api", "{p}");
    let crates = BTreeSet::from_iter(tree.lines().filter_map(|line| line.split(' ').next()));
    assert!(crates.contains("k8s-openapi"), "{tree}");
    let forbidden = CLIENTS_AND_RUNTIMES.into_iter().filter(|name| crates.contains(name));
    assert_none(
        forbidden.map(|name| format!("keelson-api depends on {name}; see `cargo tree -p keelson-api -i {name}`")),
    );
}
