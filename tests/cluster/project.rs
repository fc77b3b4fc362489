//! Rules about the project itself: its layers, its licences, and a manual that agrees with the code.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
    process::Command,
};

use keelson_testbed::{process::output_of, repository};

use crate::support::*;

/// A module imports only from lower layers.
const LAYERS: [&[&str]; 7] = [
    &["text", "json"],
    &["api"],
    &["readiness", "manifest"],
    &["cluster"],
    &["reboot", "agent", "bundle", "cloud", "admission", "migrate"],
    &["operator"],
    &["cli"],
];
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

fn files(path: &Path) -> Vec<PathBuf> {
    match path.read_dir() {
        Ok(entries) => entries.flat_map(|entry| files(&entry.unwrap().path())).collect(),
        Err(_) => vec![path.into()],
    }
}

/// A module's files, without their tests.
fn sources(module: &str) -> Vec<(PathBuf, String)> {
    let root = repository().join("src").join(module);
    let files = files(&root).into_iter().chain([root.with_extension("rs")]);
    let is_product =
        |file: &PathBuf| file.is_file() && !["tests.rs", "fixtures.rs"].iter().any(|name| file.ends_with(name));
    let read = |file| {
        let text = std::fs::read_to_string(&file).unwrap();
        (file, text.split("#[cfg(test)]\nmod tests {").next().unwrap().into())
    };
    files.filter(is_product).map(read).collect()
}

/// The first name of each path that begins with `crate::`.
fn imports(source: &str) -> BTreeSet<&str> {
    let mut names = BTreeSet::new();
    for rest in source.split("crate::").skip(1) {
        let mut depth = 0;
        let starts = rest.char_indices().map_while(|(index, c)| {
            depth += i32::from(c == '{') - i32::from(c == '}');
            (depth > 0).then_some((depth == 1 && "{,".contains(c)).then_some(index + 1))
        });
        let paths = starts.flatten().chain([0]).map(|start| rest[start..].trim_start());
        names.extend(
            paths
                .filter_map(|path| path.split(|c: char| !c.is_alphanumeric() && c != '_').next())
                .filter(|name| !name.is_empty()),
        );
    }
    names
}

#[test]
fn imports_point_down_only() {
    assert_eq!(imports("use crate::{a::{b, c}, d}; crate::e::f(g, h)"), ["a", "d", "e"].into());
    let layer = |module: &str| LAYERS.iter().position(|layer| layer.contains(&module));
    for module in LAYERS.concat() {
        for (file, source) in sources(module) {
            assert!(
                !source.contains(&"super::".repeat(file.strip_prefix(repository()).unwrap().iter().count() - 1)),
                "{file:?} climbs out"
            );
            for import in imports(&source).into_iter().filter(|import| *import != module) {
                assert!(layer(import).is_some_and(|below| Some(below) < layer(module)), "{file:?} imports {import}");
            }
        }
    }
}

#[test]
fn every_dependency_has_a_permissive_licence() {
    let mut tree = Command::new(env!("CARGO"));
    tree.current_dir(repository()).args([
        "tree",
        "--locked",
        "--package=keelson",
        "--edges=normal",
        "--prefix=none",
        "--format={p}|{l}|",
    ]);
    for line in output_of(&mut tree).unwrap().lines() {
        let offers_one = |choice: &str| choice.split([' ', '/', '(', ')']).any(|licence| LICENCES.contains(&licence));
        assert!(line.split('|').nth(1).unwrap().split(" AND ").all(offers_one), "{line}");
    }
}

fn manual() -> Vec<PathBuf> {
    let pages =
        files(&repository().join("docs")).into_iter().filter(|page| page.extension().is_some_and(|it| it == "md"));
    pages.chain(["README.md", "CONTRIBUTING.md"].map(|page| repository().join(page))).collect()
}

#[test]
fn the_manual_lists_exactly_the_events_and_reasons_that_the_code_has() {
    let is_reason = |word: &&str| {
        word.starts_with(char::is_uppercase)
            && word.len() > 3
            && word.chars().all(char::is_alphabetic)
            && word.contains(char::is_lowercase)
    };
    let quoted = |text: &str, mark| BTreeSet::from_iter(text.split(mark).filter(is_reason).map(String::from));
    let page = |name: &str| std::fs::read_to_string(repository().join("docs").join(name)).unwrap();
    let code = String::from_iter(LAYERS[4].iter().flat_map(|module| sources(module)).map(|(_, source)| source));

    let monitoring = page("monitoring.md");
    let rows = monitoring
        .split("\n## ")
        .find(|section| section.starts_with("Events"))
        .unwrap()
        .lines()
        .filter(|line| line.starts_with("| `"));
    let listed = quoted(&String::from_iter(rows.map(|row| row.split('|').nth(1).unwrap())), '`');
    assert_eq!(&listed - &quoted(&code, '"'), [].into(), "listed, and not in the code");

    // The reason is the first quoted word after each of these.
    let makers = [
        "Notice::normal(",
        "Notice::warning(",
        "Some((true, ",
        "Some((false, ",
        "self.note(",
        "Fault::new(",
        "Verdict::Delete(",
    ];
    let calls = makers.iter().flat_map(|maker| code.split(maker).skip(1)).map(|call| call.split(';').next().unwrap());
    let posted =
        BTreeSet::from_iter(calls.filter_map(|call| call.split('"').nth(1)).filter(is_reason).map(String::from));
    assert!(posted.len() > 30);
    assert_eq!(&posted - &listed, [].into(), "posted, and not listed");

    let reasons = quoted(&std::fs::read_to_string(repository().join("src/reboot/reasons.rs")).unwrap(), '"');
    assert_eq!(&reasons - &quoted(&page("troubleshooting.md"), '`'), [].into(), "reasons that are not explained");
}

#[test]
fn every_link_in_the_manual_leads_somewhere() {
    for page in manual() {
        let text = std::fs::read_to_string(&page).unwrap();
        for link in
            text.split("](").skip(1).map(|rest| rest.split(')').next().unwrap()).filter(|link| !link.contains("://"))
        {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let is_named = |line: &str| {
                line.starts_with('#')
                    && line
                        .trim_start_matches(['#', ' '])
                        .to_lowercase()
                        .replace(' ', "-")
                        .replace([',', '.', '`', '\''], "")
                        == anchor
            };
            let has_heading = || std::fs::read_to_string(&target).unwrap().lines().any(is_named);
            assert!(target.exists() && (anchor.is_empty() || has_heading()), "{page:?}: {link}");
        }
    }
}

#[test]
fn one_version_is_named_everywhere() {
    let read = |path: &str| {
        serde_saphyr::from_str::<Value>(&std::fs::read_to_string(repository().join(path)).unwrap()).unwrap()
    };
    let (chart, tag) = (read("charts/keelson/Chart.yaml"), |folder| {
        read(&format!("deploy/{folder}/kustomization.yaml"))["images"][0]["newTag"].take()
    });
    for version in [".", "components/cloud", "components/admission"]
        .map(tag)
        .iter()
        .chain([&chart["version"], &chart["appVersion"]])
    {
        assert_eq!(version, env!("CARGO_PKG_VERSION"));
    }
}
