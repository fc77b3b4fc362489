//! The UUID by which a machine is matched to its Node.

use uuid::{Uuid, uuid};

/// What firmware holds when nobody has set it.
const UNSET: [Uuid; 3] = [Uuid::nil(), Uuid::max(), uuid!("03000200-0400-0500-0006-000700080009")];

/// Vendors disagree on the byte order of the first three fields, so both orders are one value here.
#[derive(Clone, Copy, Debug)]
pub struct MachineUuid(Uuid);

fn swapped(uuid: Uuid) -> Uuid {
    Uuid::from_bytes(uuid.to_bytes_le())
}

impl MachineUuid {
    /// `None` if it identifies no machine.
    pub fn parse(text: &str) -> Option<Self> {
        let uuid = Uuid::try_parse(text.trim()).ok()?;
        (!UNSET.contains(&uuid) && !UNSET.contains(&swapped(uuid))).then_some(Self(uuid))
    }
}

impl PartialEq for MachineUuid {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0 || self.0 == swapped(other.0)
    }
}

impl std::fmt::Display for MachineUuid {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_uuid_that_nobody_has_set_identifies_nothing() {
        let zeros = "00000000-0000-0000-0000-000000000000";
        for text in ["", "Not Settable", zeros, &zeros.replace('0', "F"), "00020003-0004-0005-0006-000700080009"] {
            assert_eq!(MachineUuid::parse(text), None, "{text}");
        }
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn it_matches_in_either_byte_order_and_case_and_not_with_one_bit_changed(bytes: [u8; 16], bit in 0..128usize) {
            let parse = |bytes: [u8; 16]| MachineUuid::parse(&bytes.map(|it| format!("{it:02X}")).concat());
            let (mut reordered, mut other) = (bytes, bytes);
            [0..4, 4..6, 6..8].into_iter().for_each(|field| reordered[field].reverse());
            other[bit / 8] ^= 1 << (bit % 8);
            let uuid = MachineUuid::parse(&Uuid::from_bytes(bytes).to_string());
            prop_assert!(uuid.is_some() && uuid == parse(bytes) && uuid == parse(reordered) && uuid != parse(other));
        }
    }
}
