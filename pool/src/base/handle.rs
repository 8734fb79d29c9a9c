//! The bytes that name an exported block.

use std::fmt;
use std::ops::Range;

use super::error::Result;
use super::share_error::ShareError;
use super::types::{MemoryKind, PoolId};

const MAGIC: &[u8; 4] = b"SPSH";

/// Covers the socket's messages too.
pub(super) const VERSION: u32 = 2;

const VERSION_AT: Range<usize> = 4..8;
const BACKEND: Range<usize> = 8..24;
const UUID: Range<usize> = 24..40;
const EXPORTER: Range<usize> = 40..48;
const SECRET: Range<usize> = 48..64;
const SIZE: Range<usize> = 64..72;
const KIND: usize = 72;
const POOL: Range<usize> = 73..76;
const CHECKSUM: Range<usize> = 76..80;

const KINDS: [MemoryKind; 3] = [MemoryKind::Device, MemoryKind::Host, MemoryKind::Shared];

/// Names an exported block, as bytes that can travel over any channel.
///
/// Any process of the same user that has them can read and write the block.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct ShareHandle([u8; Self::LEN]);

impl ShareHandle {
    /// The number of its bytes.
    pub const LEN: usize = 80;

    /// A handle for a block of the device that `handle` is [naming](Self::naming).
    pub(crate) fn new(
        mut handle: Self,
        (pool, kind): (PoolId, MemoryKind),
        size: usize,
        exporter: u64,
        secret: [u8; 16],
    ) -> Self {
        let bytes = &mut handle.0;
        let kind = KINDS.iter().position(|&known| known == kind).expect("every kind is listed");
        bytes[..MAGIC.len()].copy_from_slice(MAGIC);
        bytes[VERSION_AT].copy_from_slice(&VERSION.to_le_bytes());
        bytes[EXPORTER].copy_from_slice(&exporter.to_le_bytes());
        bytes[SECRET].copy_from_slice(&secret);
        bytes[SIZE].copy_from_slice(&size.to_le_bytes());
        bytes[KIND] = kind as u8;
        bytes[POOL].copy_from_slice(&pool.get().to_le_bytes()[..POOL.len()]);
        let checksum = crc32fast::hash(&bytes[..CHECKSUM.start]);
        bytes[CHECKSUM].copy_from_slice(&checksum.to_le_bytes());
        handle
    }

    /// Bytes with only the back end and the UUID filled in.
    pub(crate) fn naming(backend: &str, uuid: Option<[u8; 16]>) -> Self {
        let mut bytes = [0; Self::LEN];
        bytes[BACKEND].iter_mut().zip(backend.bytes()).for_each(|(byte, letter)| *byte = letter);
        bytes[UUID].copy_from_slice(&uuid.unwrap_or_default());
        Self(bytes)
    }

    /// Checks bytes that came from [`as_bytes`](Self::as_bytes).
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, ShareError> {
        if !bytes.iter().zip(MAGIC).all(|(byte, expected)| byte == expected) {
            return Err(ShareError::NotAHandle);
        }
        // Before the length, which another version may change.
        let version = bytes.get(VERSION_AT).map(|version| u32::from_le_bytes(array(version)));
        if let Some(other) = version.filter(|&version| version != VERSION) {
            return Err(ShareError::Version(other));
        }
        let handle = Self(bytes.try_into().map_err(|_| ShareError::Length(bytes.len()))?);
        let intact = bytes[CHECKSUM] == crc32fast::hash(&bytes[..CHECKSUM.start]).to_le_bytes();
        let possible = handle.kind_index() < KINDS.len() && handle.size() > 0;
        if intact && possible { Ok(handle) } else { Err(ShareError::Altered) }
    }

    /// The bytes to send.
    pub fn as_bytes(&self) -> &[u8; Self::LEN] {
        &self.0
    }

    /// The size that the block was asked for with.
    pub fn size(&self) -> usize {
        usize::from_le_bytes(array(&self.0[SIZE]))
    }

    /// Where the block lives.
    pub fn kind(&self) -> MemoryKind {
        KINDS[self.kind_index()]
    }

    fn kind_index(&self) -> usize {
        self.0[KIND].into()
    }

    /// The ids that its pool may have, in rising order. Only their low bits are in the handle.
    pub(crate) fn pool_ids(&self) -> impl Iterator<Item = u64> + use<> {
        let low = self.0[POOL].iter().rev().fold(0, |id, &byte| id << 8 | u64::from(byte));
        (low..).step_by(1 << (8 * POOL.len()))
    }

    /// The name of the exporter's platform, cut to 16 bytes.
    pub fn backend(&self) -> &str {
        let name = self.0[BACKEND].utf8_chunks().next().map_or("", |chunk| chunk.valid());
        name.trim_end_matches('\0')
    }

    /// The UUID of the block's device, if that has one.
    pub fn device_uuid(&self) -> Option<[u8; 16]> {
        Some(array(&self.0[UUID])).filter(|uuid| *uuid != [0; 16])
    }

    /// Whether `other` names the same device.
    pub(crate) fn has_device_of(&self, other: &Self) -> bool {
        let both = BACKEND.start..UUID.end;
        self.0[both.clone()] == other.0[both]
    }

    /// Whether `other` names a device of the same back end.
    pub(crate) fn has_backend_of(&self, other: &Self) -> bool {
        self.0[BACKEND] == other.0[BACKEND]
    }

    /// Its back end and UUID, for messages.
    pub(crate) fn device(&self) -> String {
        let backend = self.backend().escape_debug();
        match self.device_uuid() {
            Some(uuid) => format!("{backend} device {:032x}", u128::from_be_bytes(uuid)),
            None => format!("a {backend} device"),
        }
    }

    pub(crate) fn exporter(&self) -> u64 {
        u64::from_le_bytes(array(&self.0[EXPORTER]))
    }
}

/// Leaves out the secret.
impl fmt::Debug for ShareHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ShareHandle({} bytes on {})", self.size(), self.device())
    }
}

fn array<const N: usize>(field: &[u8]) -> [u8; N] {
    field.try_into().expect("the field has that length")
}

/// Bytes from the kernel's generator, which gives up to 256 in one piece.
pub(crate) fn random<const N: usize>() -> Result<[u8; N], ShareError> {
    let mut bytes = [0; N];
    let flags = rustix::rand::GetRandomFlags::empty();
    rustix::io::retry_on_intr(|| rustix::rand::getrandom(&mut bytes[..], flags))
        .map_err(|cause| ShareError::system("getrandom", cause))?;
    Ok(bytes)
}
