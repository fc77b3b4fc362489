//! The JSON log format: one object a line, with its spans by name, as in `"spans": {"turn": {"node": "a"}}`.
//!
//! The stock format writes a span's own name under the key `name`, where it would hide the name of a Bundle or a Service.

use std::fmt;

use serde_json::{Map, Value};
use tracing::{Event, Subscriber};
use tracing_subscriber::{
    fmt::{
        FmtContext, FormatEvent, FormattedFields,
        format::{self, JsonFields, Writer},
    },
    registry::{LookupSpan, SpanRef},
};

pub struct JsonLines;

impl<S: Subscriber + for<'a> LookupSpan<'a>> FormatEvent<S, JsonFields> for JsonLines {
    fn format_event(
        &self,
        context: &FmtContext<'_, S, JsonFields>,
        mut writer: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let stock =
            format::json().flatten_event(true).with_target(false).with_current_span(false).with_span_list(false);
        let Some(scope) = context.event_scope() else { return stock.format_event(context, writer, event) };
        let spans: Map<_, _> = scope.from_root().map(|span| (span.name().to_owned(), fields_of(&span))).collect();
        let mut line = String::new();
        stock.format_event(context, Writer::new(&mut line), event)?;
        let unclosed = line.trim_end().strip_suffix('}').ok_or(fmt::Error)?;
        writeln!(writer, r#"{unclosed},"spans":{}}}"#, Value::Object(spans))
    }
}

fn fields_of<'a>(span: &SpanRef<'a, impl LookupSpan<'a>>) -> Value {
    let extensions = span.extensions();
    extensions
        .get::<FormattedFields<JsonFields>>()
        .and_then(|fields| serde_json::from_str(fields).ok())
        .unwrap_or_default()
}
