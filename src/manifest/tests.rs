use proptest::prelude::*;
use serde_json::json;

use super::*;

const TWO: &str = "kind: A\ndata: |\n  é\n  b\n---\n# nothing\n---\nkind: B\n";

fn read(bytes: impl AsRef<[u8]>) -> Manifests {
    let mut manifests = Manifests::default();
    manifests.read("f", bytes.as_ref());
    manifests
}

fn objects(bytes: impl AsRef<[u8]>) -> Vec<Value> {
    let manifests = read(bytes);
    assert_eq!(manifests.errors, [""; 0]);
    manifests.documents.into_iter().map(|document| document.object.parsed()).collect()
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let windows = format!("\u{feff}{}", TWO.replace('\n', "\r\n"));
    for bytes in [
        windows.clone().into_bytes(),
        windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        windows.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        format!("%YAML 1.1\n---\n{TWO}...\n---\n").into_bytes(),
        TWO.replace("kind: B", "\u{feff}kind: B").into_bytes(),
        br#"{"kind": "A", "data": "\u00e9\nb\n"} {"kind": "List", "items": [{"kind": "B"}]}"#.into(),
    ] {
        assert_eq!(objects(&bytes), [json!({"kind": "A", "data": "é\nb\n"}), json!({"kind": "B"})], "{bytes:?}");
    }
}

#[test]
fn utf16_is_refused_without_a_byte_order_mark_or_when_it_is_cut_short() {
    let encoded = |text: &str, unit: fn(u16) -> [u8; 2]| Vec::from_iter(text.encode_utf16().flat_map(unit));
    let marked = encoded("\u{feff}kind: A\nname: b", u16::to_le_bytes);
    for (bytes, expected) in [
        (encoded("kind: A\n", u16::to_le_bytes), "f:1: this holds a NUL byte"),
        (encoded("kind: A\n", u16::to_be_bytes), "f:1: this holds a NUL byte"),
        (encoded(TWO, u16::to_le_bytes), "f:3: this is not UTF-8"),
        (marked[..marked.len() - 1].to_vec(), "f:2: this is not UTF-16LE"),
    ] {
        let manifests = read(bytes);
        assert!(manifests.documents.is_empty() && manifests.errors[0].starts_with(expected), "{manifests:?}");
    }
}

#[test]
fn pasted_and_exported_text_is_read_right_or_refused_by_cause() {
    assert_eq!(objects(r#"{"kind": "A", "n": [2.0, 2.5]}"#), [json!({"kind": "A", "n": [2, 2.5]})]);
    assert!(read("kind: 'Deployment '").errors[0].contains("its kind has a character"));
    assert!(read("apiVersion:\u{a0}v1\nkind: A\n").errors[0].contains("no-break space"));
    assert!(read("```yaml\nkind: A\n```\n").errors[0].contains("Markdown"));
    assert!(read("// exported\n{\n  \"kind\": \"A\"\n}\n").errors[0].contains("// comments"));
}

#[test]
fn objects_and_items_know_their_lines() {
    let lines = |text| read(text).documents.iter().map(|document| document.origin.line).collect::<Vec<_>>();
    assert_eq!(lines("# x\nkind: A\n---\nkind: RoleList\nitems:\n- a: 1\n- b: 2\n"), [2, 6, 7]);
    assert_eq!(lines("\n{\"kind\":\n\"A\"}\n\n{\"kind\": \"B\"}"), [2, 5]);
}

#[test]
fn every_error_is_reported_with_its_line_and_without_its_text() {
    let manifests = read(
        "kind: A\n---\npassword: \"hunter2\n---\n- hunter2\n---\nname: x\n---\nkind: B\npassword: *hunter2\n---\nkind: C\n",
    );
    let places: Vec<_> = manifests.errors.iter().map(|error| error.split(": ").next().unwrap()).collect();
    assert_eq!((places, manifests.documents.len()), (vec!["f:3", "f:5", "f:7", "f:10"], 2));
    assert!(!manifests.errors.concat().contains("hunter2"), "{:?}", manifests.errors);
    assert!(read(b"kind: A\nname: \xe9\n").errors[0].starts_with("f:2: this is not UTF-8"));
}

#[test]
fn what_is_past_a_limit_is_refused_by_name() {
    let laughs: String = (1..30).map(|n| format!("a{n}: &a{n} [*a{0}, *a{0}, *a{0}, *a{0}]\n", n - 1)).collect();
    let tower: String = (1..500).map(|n| format!("a{n}: &a{n} [*a{}]\n", n - 1)).collect();
    for (text, limit) in [
        (format!("kind: A\na0: &a0 ha\n{laughs}"), "aliases expand"),
        (format!("kind: A\na0: &a0 ha\n{tower}"), "deeper"),
        (format!("kind: A\na:\n{}x", "- ".repeat(100_000)), "deeper"),
        (format!("{{\"kind\": \"A\", \"a\": {}1{}}}", "[".repeat(110), "]".repeat(110)), "deeper"),
        ("{\"kind\":\"A\"}".repeat(MOST_OBJECTS + 1), "more objects"),
        (" ".repeat(MOST_BYTES + 1), "larger"),
    ] {
        let errors = read(text).errors;
        assert!(errors.len() == 1 && errors[0].contains(limit) && errors[0].contains("limit"), "{limit}: {errors:?}");
    }
}

fn of_size(bytes: usize) -> String {
    format!(r#"{{"a":"{}","kind":"A"}}"#, "a".repeat(bytes - r#"{"a":"","kind":"A"}"#.len()))
}

#[test]
fn the_limit_on_an_object_is_exact_and_is_none_on_a_list() {
    let (largest, too_large) = (of_size(MOST_OBJECT_BYTES), of_size(MOST_OBJECT_BYTES + 1));
    for start in ["", "---\n"] {
        let manifests = read(format!(r#"{start}{{"items": [{largest}, {too_large}, {largest}], "kind": "List"}}"#));
        assert_eq!((manifests.documents.len(), manifests.errors.len()), (2, 1));
        assert!(manifests.errors[0].contains("limit of 3 MiB"));
        let not_a_list = read(format!(r#"{start}{{"items": [{largest}, {largest}], "kind": "A"}}"#));
        assert!(not_a_list.errors[0].contains("limit of 3 MiB"));
    }
}

#[test]
fn an_object_is_refused_before_its_end_is_read() {
    let lines = format!("- {}\n", "a".repeat(100_000)).repeat(40);
    let manifests = read(format!("kind: A\na:\n{lines}- *unknown\n---\nkind: B\n"));
    assert!(manifests.errors[0].starts_with("f:35: this object is larger"), "{:?}", manifests.errors);
    assert_eq!(manifests.documents[0].kind, "B");
}

#[test]
fn errors_are_capped_but_objects_and_a_passed_limit_are_not_lost() {
    let mut manifests = Manifests::with_limit(1 << 20);
    manifests.read("f", format!("{}---\nkind: A\n", "--- [\n".repeat(2 * MOST_ERRORS)).as_bytes());
    manifests.read("g", &[b' '; 1 << 20]);
    let [more, limit] = &manifests.errors[MOST_ERRORS..] else { panic!("{}", manifests.errors.len()) };
    assert!(more.contains("more errors") && limit.starts_with("g: the input is larger than the limit of 1 MiB"));
    assert_eq!(manifests.documents.len(), 1);
}

#[test]
fn a_smaller_limit_bounds_whatever_expands() {
    let long = "a".repeat(400);
    for (text, limit) in [
        (format!("kind: A\na: &a {long}\nb: [{}]", "*a,".repeat(20)), "aliases expand past the limit of 2 KiB"),
        (format!("kind: AList\napiVersion: {long}\nitems: [{}]", "{},".repeat(20)), "limit of 6 KiB"),
        ("---\n{kind: A,b,c,d,e,f,g,h}\n".repeat(140), "limit of 6 KiB"),
        (format!("items: [{}]", "{a},".repeat(1000)), "limit of 6 KiB"),
    ] {
        let mut manifests = Manifests::with_limit(4096);
        manifests.read("f", text.as_bytes());
        assert!(matches!(&manifests.errors[..], [error] if error.contains(limit)), "{:?}", manifests.errors);
    }
}

#[test]
fn any_number_of_bare_dashes_is_read_and_other_dashes_stay() {
    let text = format!("kind: A\n...\nkind: B\na: [{}]\nb: '[ -]'\nc: x -, y\n", "-,".repeat(100));
    assert_eq!(
        objects(text),
        [json!({"kind": "A"}), json!({"kind": "B", "a": vec!["-"; 100], "b": "[ -]", "c": "x -, y"})]
    );
}

proptest! {
    #![proptest_config(crate::testing::seeded())]

    #[test]
    fn written_yaml_reads_back(data in crate::testing::any_json()) {
        let object = json!({"kind": "A", "data": data});
        prop_assert_eq!(objects(serde_saphyr::to_string(&object).unwrap()), [object]);
    }

    #[test]
    fn an_object_has_one_text_however_it_came(data in crate::testing::any_json()) {
        let object = json!({"kind": "A", "items": data});
        let list = format!(r#"{{"kind": "List", "items": [{{"kind": "A", "items": 0, "items": {data:#}}}]}}"#);
        for text in [format!("---\n{list}"), list] {
            let manifests = read(text);
            prop_assert_eq!(manifests.documents[0].object.as_str(), object.to_string());
        }
    }

    #[test]
    fn any_text_gives_objects_with_kinds_or_errors_with_locations(text in "(kind: A\n|items:|[-&*<:\\[\\]{}!|'\"?#, a1.\n\té]){0,40}") {
        let manifests = read(&text);
        prop_assert!(manifests.documents.iter().all(|document| document.object.parsed()["kind"].is_string()));
        prop_assert!(manifests.errors.iter().all(|error| error.starts_with("f:")));
    }
}

#[test]
fn fuzz_manifests() {
    let samples = [
        include_str!("../../examples/hello/hello.yaml"),
        include_str!("../../examples/readiness-rules.yaml"),
        "a: &a {b: [1, 0644, yes, ~]}\nkind: List\napiVersion: v1\nitems:\n- <<: *a\n  kind: A\n  c: |\n    d\n  e: !!binary aGk=\n",
        r#"{"kind": "A", "apiVersion": "v1", "metadata": {"name": "\u00e9"}} {"kind": "List", "items": [{"kind": "B"}]}"#,
    ];
    crate::testing::fuzz::Fuzzer::run(&[include_str!("yaml.rs"), include_str!("scalar.rs")], |fuzzer| {
        let (sample, mut manifests) = (fuzzer.pick(&samples), Manifests::default());
        let bytes = fuzzer.bytes(sample.as_bytes());
        manifests.read("file", &bytes);
        let _ = settings(&bytes);
        assert!(manifests.documents.iter().all(|document| document.object.parsed()["kind"].is_string()));
        assert!(manifests.errors.iter().all(|error| error.starts_with("file") && error.len() < 2048));
    });
}
