//! The reasons of the cloud controller's Events and conditions. People alert on them, so they never change.

/// Of an Event, and of the condition that says the same.
#[derive(Clone, Copy, Debug, PartialEq, strum::IntoStaticStr)]
pub enum CloudReason {
    // Progress of a Service, named as by the stock controller.
    EnsuringLoadBalancer,
    EnsuredLoadBalancer,
    UpdatedLoadBalancer,
    DeletingLoadBalancer,
    DeletedLoadBalancer,

    // The call to the cloud that failed. These are also the `operation` label of the calls' metric.
    CreateOrUpdateBackendPool,
    CreateOrUpdateLoadBalancer,
    CreateOrUpdatePublicIPAddress,
    CreateOrUpdateSecurityRule,
    DeleteLoadBalancer,
    DeletePublicIPAddress,
    DeleteSecurityRule,
    GetLoadBalancer,
    GetPublicIPAddress,
    GetSecurityGroup,
    GetZones,
    ListPublicIPAddresses,
    SignIn,

    // Other failures.
    CloudProviderNotFound,
    CloudProviderPaused,
    InvalidCloudConfiguration,
    NodeLeftOut,
    SyncLoadBalancerFailed,
    UnAvailableLoadBalancer,
    UnsupportedConfiguration,
    WaitingForCloud,

    // Warnings on a Service that is served all the same.
    ConflictConfiguration,
    ProbePathUnused,
}

impl CloudReason {
    pub fn as_str(self) -> &'static str {
        self.into()
    }
}

/// Of a CloudProvider's condition while nothing is wrong.
#[derive(Clone, Copy, Debug, PartialEq, strum::IntoStaticStr)]
pub enum HealthyReason {
    SignedIn,
    WithinQuota,
}

impl HealthyReason {
    pub fn as_str(self) -> &'static str {
        self.into()
    }
}
