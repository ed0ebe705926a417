//! The speculation controls that a process can set for itself and its children.

use rustix::process::{
    SpeculationFeature, SpeculationFeatureControl, SpeculationFeatureState,
    control_speculative_feature, speculative_feature_state,
};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Mitigation {
    StoreBypass,
    IndirectBranch,
}

impl Mitigation {
    fn feature(self) -> SpeculationFeature {
        match self {
            Self::StoreBypass => SpeculationFeature::SpeculativeStoreBypass,
            Self::IndirectBranch => SpeculationFeature::IndirectBranchSpeculation,
        }
    }

    /// For the calling thread, and what it starts. It makes one system call.
    pub fn switch_on(self) -> rustix::io::Result<()> {
        control_speculative_feature(self.feature(), SpeculationFeatureControl::DISABLE)
    }

    /// Whether the CPU is not affected, or the kernel has it on for everyone.
    pub fn is_needless(self) -> bool {
        let off = SpeculationFeatureState::DISABLE | SpeculationFeatureState::FORCE_DISABLE;
        speculative_feature_state(self.feature())
            .ok()
            .flatten()
            .is_some_and(|state| state.is_empty() || state.intersects(off))
    }
}
