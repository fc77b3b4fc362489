//! The host's system bus, and which of its errors are definite refusals.

use std::time::Duration;

use zbus::DBusError;

const BUS_DEADLINE: Duration = Duration::from_secs(25);
const NOT_REFUSALS: [&str; 5] = ["NoReply", "Timeout", "Disconnected", "OperationInProgress", "ShuttingDown"];

/// Honours `DBUS_SYSTEM_BUS_ADDRESS`.
pub async fn system_bus() -> zbus::Result<zbus::Connection> {
    let connect = zbus::connection::Builder::system().method_timeout(BUS_DEADLINE).build();
    tokio::time::timeout(BUS_DEADLINE, connect)
        .await
        .map_err(|_| zbus::Error::Failure("the bus does not answer".into()))?
}

/// `None` unless the other side answered.
fn error_name(error: &zbus::Error) -> Option<String> {
    match error {
        zbus::Error::MethodError(name, ..) => Some(name.to_string()),
        zbus::Error::FDO(error) if !matches!(**error, zbus::fdo::Error::ZBus(_)) => Some(error.name().to_string()),
        _ => None,
    }
}

/// Whether the other side answered with an error whose D-Bus name contains `part`.
pub fn is_named(error: &zbus::Error, part: &str) -> bool {
    error_name(error).is_some_and(|name| name.contains(part))
}

pub fn as_refusal(error: &zbus::Error) -> Option<String> {
    let name = error_name(error)?;
    (!NOT_REFUSALS.iter().any(|word| name.ends_with(word))).then(|| error.to_string())
}

#[cfg(test)]
mod tests {
    use zbus::fdo;

    use super::*;

    #[test]
    fn only_an_answer_from_the_other_side_is_a_refusal() {
        let answered = |error| as_refusal(&zbus::Error::FDO(Box::new(error)));
        assert!(answered(fdo::Error::AccessDenied("inhibited".into())).unwrap().ends_with("AccessDenied: inhibited"));
        assert!(answered(fdo::Error::ServiceUnknown("no logind".into())).is_some());
        assert_eq!(answered(fdo::Error::NoReply("gone".into())), None);
        assert_eq!(as_refusal(&std::io::Error::from(std::io::ErrorKind::BrokenPipe).into()), None);
    }
}
