//! The version in the manifests and the chart.

use keelson_testbed::repository;
use serde_json::Value;

#[test]
fn one_version_is_named_everywhere() {
    let read = |path: &str| {
        serde_saphyr::from_str::<Value>(&std::fs::read_to_string(repository().join(path)).unwrap()).unwrap()
    };
    let (chart, tag) = (read("charts/keelson/Chart.yaml"), |folder| {
        read(&format!("deploy/{folder}/kustomization.yaml"))["images"][0]["newTag"].take()
    });
    for version in [".", "components/cloud", "components/power", "components/admission"]
        .map(tag)
        .iter()
        .chain([&chart["version"], &chart["appVersion"]])
    {
        assert_eq!(version, env!("CARGO_PKG_VERSION"));
    }
}
