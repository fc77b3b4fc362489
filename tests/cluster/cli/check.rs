//! `keelson check`, and manifests as kubectl reads them.

use std::{fs, path::Path, process::Command};

use keelson_testbed::{outside_data, repository};

use crate::support::*;

/// The exit code, the JSON lines, and standard error.
fn check(arguments: &[&Path]) -> (i32, Vec<Value>, String) {
    let output =
        Command::new(KEELSON).env_clear().args(["check", "-o", "json", "-f"]).args(arguments).output().unwrap();
    let lines =
        String::from_utf8(output.stdout).unwrap().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    (output.status.code().unwrap(), lines, String::from_utf8(output.stderr).unwrap())
}

#[tokio::test]
async fn awkward_yaml_means_what_it_means_to_kubectl() {
    let (world, tenant) = world_with_tenant().await;
    let kind = keelson_testbed::tenant::CustomKind::new(json!({}));
    kind.install(&world, &tenant).await;
    let spec = r#"
  truths: [y, Y, yes, Yes, YES, yEs, on, Off, n, NO, true, tRUE, "yes", 'on', !!str no]
  numbers: [0644, 0o17, 0x1F, 0b101, -0x10, 08, 1_000, +5, 1e3, 1.0, 1.5, .5, 5., 1e, 0., 00, 12:30:45, 1.2.3, "1", !!str 2, !!int "3", -, +, 0x]
  nothing: [~, null, Null, NULL, nULL, "", "null"]
  words: [=, 2027-01-01, 2027-01-01T10:00:00Z, <<, a: b, "\u00e9\t", !!binary aGk=, inf, nan]
  keys: {on: 1, no: 2, 3: 3, 1.5: 4, 010: 5, "yes": 6}
  twice: {a: 1, a: 2}
  base: &base {a: 1, b: 1}
  other: &other {b: 2, c: 2}
  merged:
    <<: [*base, *other]
    c: 3
  merged_last:
    a: 0
    <<: *base
  copy: *other
  literal: |+
    one
    --- not a separator

  folded: >-
    one
    two
"#;
    let text = format!(
        "\u{feff}---\n# first\n---\napiVersion: {}\nkind: Octopus\nmetadata: {{name: paul}}\nspec:{spec}---\n",
        kind.api_version
    );
    let file = world.folder().join("awkward.yaml");
    fs::write(&file, text.replace('\n', "\r\n")).unwrap();
    let file = file.to_str().unwrap();

    run(&world, &tenant, &["apply", "app", "-f", file], 0).await;
    let theirs: Value = serde_json::from_str(
        &world.plane().kubectl(&["create", "--dry-run=client", "--validate=false", "-o", "json", "-f", file]).unwrap(),
    )
    .unwrap();
    let ours = world.api.get(&kind.path(&world.namespace, "paul")).await;
    for (field, expected) in theirs["spec"].as_object().unwrap() {
        assert_eq!(&ours["spec"][field], expected, "{field}");
    }
}

#[tokio::test]
async fn folders_are_read_in_order_in_any_letter_case() {
    let world = world(0).await;
    let folder = world.folder().join("manifests");
    fs::create_dir_all(folder.join("inner")).unwrap();
    for file in ["a.YAML", "b.Yml", "c.JSON", "README.md", "._a.yaml", "inner/d.yaml"] {
        fs::write(folder.join(file), config_map(file, "").to_string()).unwrap();
    }
    let names = |lines: &[Value]| lines.iter().map(|line| text(&line["name"]).to_owned()).collect::<Vec<_>>();
    let (code, lines, warning) = check(&[&folder]);
    assert_eq!((code, names(&lines)), (0, vec!["a.YAML".into(), "b.Yml".into(), "c.JSON".into()]));
    assert_says(&warning, &["d.yaml is not read; pass -R"]);
    assert_eq!(
        lines[0],
        json!({"kind": "ConfigMap", "name": "a.YAML", "state": "Ready", "rule": "builtin/ConfigMap", "message": "it exists"})
    );
    assert_eq!(check(&[&folder, Path::new("-R")]).1.len(), 4);

    let (code, lines, error) = check(&[&folder.join("absent.yaml"), &folder.join("a.YAML")]);
    assert!(code == 2 && lines.len() == 1 && error.contains("absent.yaml: it cannot be read"), "{error}");
}

#[tokio::test]
async fn an_unknown_verdict_comes_with_a_rule_that_can_be_saved_and_used() {
    let world = world(0).await;
    let widget = |name| json!({"apiVersion": "example.com/v1", "kind": "Widget", "metadata": {"name": name}, "status": {"state": 1}});
    let (objects, rules) = (world.file(&[widget("a"), widget("b")]), world.folder().join("rules.yaml"));
    let (code, lines, starter) = check(&[Path::new(&objects)]);
    assert_eq!((code, lines.len(), starter.matches("kind: ReadinessRule").count()), (0, 2, 1), "{starter}");

    fs::write(&rules, starter).unwrap();
    let (_, lines, errors) = check(&[Path::new(&objects), Path::new("--rules"), &rules]);
    assert_eq!((text(&lines[0]["state"]), errors.as_str()), ("Ready", ""));
    world.plane().kubectl(&["apply", "--dry-run=server", "-f", rules.to_str().unwrap()]).unwrap();
}

#[tokio::test]
#[ignore = "needs the public data in ../shared/data"]
async fn conventions_agree_with_the_public_corpus() {
    let corpus = outside_data("readiness/cases.jsonl");
    let world = world(0).await;
    let cases: Vec<Value> =
        fs::read_to_string(corpus).unwrap().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let objects = world.folder().join("objects.json");
    fs::write(&objects, cases.iter().map(|case| case["object"].to_string() + "\n").collect::<String>()).unwrap();
    let agreement = |arguments: &[&Path]| {
        let (code, verdicts, errors) = check(arguments);
        assert_eq!((code, verdicts.len()), (0, cases.len()), "{errors}");
        cases
            .iter()
            .zip(verdicts)
            .filter(|(case, verdict)| (case["expected"] == "Healthy") == (verdict["state"] == "Ready"))
            .count()
    };
    let by_conventions = agreement(&[&objects]);
    println!("{by_conventions} of {} agree", cases.len());
    assert!(by_conventions * 100 >= cases.len() * 92, "{by_conventions} of {}", cases.len());
    assert!(
        agreement(&[&objects, Path::new("--rules"), &repository().join("examples/readiness-rules.yaml")])
            > by_conventions
    );
}

#[test]
fn a_built_in_kind_in_the_wrong_case_is_not_judged_as_a_custom_one() {
    let scratch = keelson_testbed::process::ProcessGroup::new().unwrap();
    let path = scratch.folder().join("object.yaml");
    fs::write(&path, "{apiVersion: v1, kind: Configmap, metadata: {name: a}}").unwrap();
    let (code, lines, error) = check(&[&path]);
    assert!(code == 2 && lines.is_empty() && error.contains("write ConfigMap"), "{error}");
}
