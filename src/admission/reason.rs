//! The reasons of the admission controller's Events and conditions. People alert on them, so they never change.

/// Of a step's `Active` condition, which is true only with `Probed`.
#[derive(Clone, Copy, Debug, PartialEq, strum::IntoStaticStr)]
pub enum ActiveReason {
    Probed,
    AmbiguousPort,
    CABundleUnavailable,
    CertificateNotTrusted,
    Cycle,
    InvalidCABundle,
    InvalidSpec,
    Paused,
    PortNotFound,
    ProbeFailed,
    Registering,
    RegistrationRefused,
    ServiceNotFound,
}

impl ActiveReason {
    pub fn as_str(self) -> &'static str {
        self.into()
    }
}

/// Of an Event on a step, or on a held object and its owner.
#[derive(Clone, Copy, Debug, PartialEq, strum::IntoStaticStr)]
pub enum AdmissionEventReason {
    InitializerFailed,
    InitializerSkipped,
    InitializerTimedOut,
    StepFailed,
    StepInactive,
}

impl AdmissionEventReason {
    pub fn as_str(self) -> &'static str {
        self.into()
    }
}
