//! The links in the manual.

use std::path::{Path, PathBuf};

use keelson_testbed::repository;

use crate::support::assert_none;

fn files(path: &Path) -> Vec<PathBuf> {
    match path.read_dir() {
        Ok(entries) => entries.flat_map(|entry| files(&entry.unwrap().path())).collect(),
        Err(_) => vec![path.into()],
    }
}

fn manual() -> Vec<PathBuf> {
    let pages =
        files(&repository().join("docs")).into_iter().filter(|page| page.extension().is_some_and(|it| it == "md"));
    pages.chain(["README.md", "CONTRIBUTING.md"].map(|page| repository().join(page))).collect()
}

#[test]
fn every_link_in_the_manual_leads_somewhere() {
    let mut broken = Vec::new();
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
            if !(target.exists() && (anchor.is_empty() || has_heading())) {
                broken.push(format!("{}: {link}", page.display()));
            }
        }
    }
    assert_none(broken);
}
