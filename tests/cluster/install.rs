//! What an installation must do, whichever controllers it has.

mod chart;
mod leadership;
mod manifests;
mod monitoring;
mod overload;
mod platforms;
mod upgrade;
