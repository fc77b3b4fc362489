//! Reads and remembers what the API server knows of a kind: its table, and its CRD if the caller may read that.

use std::{cell::RefCell, collections::BTreeMap, time::Duration};

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use serde::Deserialize;
use serde_json::Value;
use tokio::time::Instant;

use crate::{
    cluster::{client::Cluster, discovery::Kind, error::ApiError, resource_ref::ResourceRef},
    json::text,
    readiness::hints::{StatusSchema, is_status_column},
    text::clip,
};

const TABLE: &str = "application/json;as=Table;v=v1;g=meta.k8s.io";
/// A CRD can be upgraded, and a right granted.
const KEPT_FOR: Duration = Duration::from_secs(600);
const MOST_KEPT: usize = 8192;

/// The headings and cells of an object's status columns.
type Row = Vec<(String, Value)>;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Table {
    column_definitions: Option<Vec<TableColumn>>,
    rows: Option<Vec<TableRow>>,
}

#[derive(Deserialize)]
struct TableColumn {
    #[serde(default)]
    name: String,
}

#[derive(Deserialize)]
struct TableRow {
    #[serde(default)]
    cells: Vec<Value>,
}

struct Answers<T>(RefCell<BTreeMap<(ResourceRef, String), (Instant, T)>>);

impl<T> Default for Answers<T> {
    fn default() -> Self {
        Self(RefCell::default())
    }
}

impl<T: Clone> Answers<T> {
    fn get(&self, target: &ResourceRef, detail: &str) -> Option<T> {
        let answers = self.0.borrow();
        let (at, answer) = answers.get(&(target.clone(), detail.into()))?;
        (at.elapsed() < KEPT_FOR).then(|| answer.clone())
    }

    fn set(&self, target: &ResourceRef, detail: &str, answer: T) {
        let mut answers = self.0.borrow_mut();
        if answers.len() >= MOST_KEPT {
            answers.clear();
        }
        answers.insert((target.clone(), detail.into()), (Instant::now(), answer));
    }
}

#[derive(Default)]
pub struct KindFacts {
    shows_status: Answers<bool>,
    /// By the object's UID, with the resource version that it was read for.
    rows: Answers<(String, Row)>,
    /// By the caller's namespace, so that one tenant's rights do not decide for another.
    schemas: Answers<Option<StatusSchema>>,
}

impl KindFacts {
    /// Whether the kind's table has a status column.
    pub async fn shows_status(&self, cluster: &Cluster, kind: &Kind, object: &Value) -> Result<bool, ApiError> {
        match self.shows_status.get(&kind.all, "") {
            Some(shows_status) => Ok(shows_status),
            None => Ok(!self.row(cluster, kind, object).await?.is_empty()),
        }
    }

    pub async fn row(&self, cluster: &Cluster, kind: &Kind, object: &Value) -> Result<Row, ApiError> {
        let field = |name: &str| text(&object["metadata"][name]);
        if self.shows_status.get(&kind.all, "") == Some(false) {
            return Ok(Row::new());
        }
        let known = self.rows.get(&kind.all, field("uid"));
        if let Some((_, row)) = known.filter(|(version, _)| version == field("resourceVersion")) {
            return Ok(row);
        }
        let target = kind.within(field("namespace")).named(field("name")).as_collection();
        let table: Table = cluster.get_as(&target, TABLE).await?;
        let cells = table.rows.into_iter().flatten().next().map(|row| row.cells).unwrap_or_default();
        let short = |cell: Value| cell.as_str().map(|text| clip(text, 100).into()).unwrap_or(cell);
        let cells = cells.into_iter().map(short).chain(std::iter::repeat(Value::Null));
        let headings = table.column_definitions.into_iter().flatten().map(|column| column.name);
        let row: Row = headings.zip(cells).filter(|(heading, _)| is_status_column(heading)).collect();
        self.shows_status.set(&kind.all, "", !row.is_empty());
        self.rows.set(&kind.all, field("uid"), (field("resourceVersion").into(), row.clone()));
        Ok(row)
    }

    /// `None` if the kind has no CRD, or it cannot be read. That is remembered too.
    pub async fn schema(&self, cluster: &Cluster, kind: &Kind) -> Option<StatusSchema> {
        if let Some(known) = self.schemas.get(&kind.all, cluster.namespace()) {
            return known;
        }
        let name = format!("{}.{}", kind.all.plural, kind.all.group);
        let definition = cluster.get::<Value>(&ResourceRef::all::<CustomResourceDefinition>().named(&name)).await;
        let schema = definition.ok().flatten().and_then(|definition| StatusSchema::of(&definition, &kind.all.version));
        self.schemas.set(&kind.all, cluster.namespace(), schema.clone());
        schema
    }
}
