//! Notices input that leaves out part of a set's folder, which would prune that part.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use keelson_api::inventory::Key;

use crate::{
    cli::inputs::{Files, read_paths},
    json::text,
    manifest::Document,
    text::{digest, some_of},
};

const MOST_FOLDERS: usize = 16;

/// Both as it was typed and in full, since a pipeline's checkout can be anywhere and a person can be in any folder.
fn digests(folder: &Path) -> [String; 2] {
    let typed = PathBuf::from_iter(folder.components().filter(|part| *part != std::path::Component::CurDir));
    [Path::new(".").join(folder).canonicalize().unwrap_or_default(), typed]
        .map(|path| digest(&path.to_string_lossy(), 8))
}

/// What is stored of the folders that a set was read from. It does not reveal their names.
pub fn folder_digests(files: &Files) -> String {
    Vec::from_iter(
        files.paths.iter().filter(|path| path.is_dir()).take(MOST_FOLDERS).flat_map(|folder| digests(folder)),
    )
    .join(",")
}

/// Objects, if they are still in a folder of which only a part is read. `earlier` is from [`folder_digests`].
pub fn objection(files: &Files, read: &[Document], earlier: &str, pruned: &[Key]) -> Option<String> {
    let was_read =
        |folder: &&Path| digests(folder).iter().any(|digest| earlier.split(',').any(|stored| stored == digest));
    let paths = || files.paths.iter().filter(|path| *path != Path::new("-"));
    let without_subfolders = paths().filter(|path| path.is_dir() && !files.recursive).map(PathBuf::as_path);
    let folders = BTreeSet::from_iter(
        paths().flat_map(|path| path.ancestors().skip(1).filter(was_read)).chain(without_subfolders),
    );
    let folders = Vec::from_iter(folders.into_iter().map(|folder| Path::new(".").join(folder)));

    let file_of = |document: &Document| Path::new(&*document.origin.source).canonicalize().unwrap_or_default();
    let read_files = BTreeSet::from_iter(read.iter().filter(|_| !folders.is_empty()).map(file_of));
    let (mut objects, mut unread_files) = (BTreeSet::new(), BTreeSet::new());
    for document in
        read_paths(&folders, true).documents.iter().filter(|document| !read_files.contains(&file_of(document)))
    {
        let metadata = document.object.parsed()["metadata"].take();
        let is_it = |key: &&Key| {
            key.kind == document.kind
                && key.name == text(&metadata["name"])
                && metadata["namespace"].as_str().is_none_or(|it| it == key.namespace || key.namespace.is_empty())
        };
        if let Some(key) = pruned.iter().find(is_it) {
            objects.insert(key.to_string());
            unread_files.insert(document.origin.source.trim_start_matches("./").to_owned());
        }
    }
    (!objects.is_empty()).then(|| {
        format!(
            "this would prune {}, but {} still has that and is not read; give the whole folder with -R, or pass --force-prune if this is meant",
            some_of(objects),
            some_of(unread_files)
        )
    })
}
