//! All that the Service table holds about a frontend, apart from its endpoints. When an endpoint is
//! replaced this stays the same, so the sets and maps that hold it need no work.

use marline_model::services::{Backends, Dispatch, FrontendType, Source, SourceRanges};

use super::slots::Slots;

/// What a verdict map does with a new connection.
#[derive(Clone, Copy, PartialEq)]
pub enum Action {
    Refuse,
    Drop,
    Pick { endpoints: u32 },
}

/// Whose connections are masqueraded.
#[derive(Clone, Copy, PartialEq)]
pub enum Snat {
    ClusterIp,
    ClusterPolicy,
    LocalPolicy,
}

#[derive(PartialEq)]
pub struct Treatment<'a> {
    pub main: Action,
    /// For clients outside the cluster, under `externalTrafficPolicy: Local`.
    pub external: Option<Action>,
    pub snat: Snat,
    pub affinity_seconds: Option<u32>,
    pub allowed_sources: Option<&'a SourceRanges>,
}

/// A frontend's slots in `MAIN_MAPS` and in `EXTERNAL_MAPS`.
#[derive(Default)]
pub struct FrontendSlots {
    pub main: Slots,
    pub external: Slots,
}

impl Action {
    fn of(backends: &Backends, slots: &Slots) -> Action {
        match backends {
            Backends::Refuse => Action::Refuse,
            Backends::Drop => Action::Drop,
            Backends::To(_) => Action::Pick {
                endpoints: slots.order().len() as u32,
            },
        }
    }
}

impl<'a> Treatment<'a> {
    pub fn of(dispatch: &'a Dispatch, slots: &FrontendSlots) -> Self {
        let from_outside = dispatch.from_outside.as_ref();
        Treatment {
            main: Action::of(&dispatch.backends, &slots.main),
            external: from_outside.map(|backends| Action::of(backends, &slots.external)),
            snat: match dispatch.frontend_type {
                FrontendType::ClusterIp => Snat::ClusterIp,
                _ if dispatch.masquerades(Source::Outside) => Snat::ClusterPolicy,
                _ => Snat::LocalPolicy,
            },
            affinity_seconds: dispatch.affinity_seconds,
            allowed_sources: dispatch.allowed_sources.as_ref(),
        }
    }
}
