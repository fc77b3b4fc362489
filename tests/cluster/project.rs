//! Rules about the project itself: its layers, its dependencies, and a manual that agrees with the code.

mod cycles;
mod dependencies;
mod imports;
mod layers;
mod links;
mod modules;
mod reasons;
mod syntax;
mod version;
