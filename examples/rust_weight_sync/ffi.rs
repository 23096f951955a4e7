//! What this example needs of `<shardwire/shardwire.h>`. bindgen can write the whole of it.
//!
//! A struct may stop after any field that leaves no padding: `struct_size` tells the library, which
//! takes the rest as zero.

use std::ffi::CStr;
use std::mem::{size_of, zeroed};
use std::os::raw::{c_char, c_int, c_void};

pub type Text = *const c_char;
/// A registry, volume, client, share, subscription or transfer.
pub type Handle = *mut c_void;
type Unused = *const c_void;

#[must_use]
#[repr(transparent)]
pub struct Status(c_int);

impl Status {
    pub fn check(self) -> Result<(), String> {
        if self.0 == 0 {
            return Ok(());
        }
        let message = unsafe { CStr::from_ptr(shardwire_error_message()) };
        Err(message.to_string_lossy().into_owned())
    }
}

/// Declares a struct that starts with `struct_size`, and whose other fields default to zero.
macro_rules! sized {
    ($name:ident { $($field:ident: $kind:ty,)* }) => {
        #[repr(C)]
        pub struct $name {
            pub struct_size: usize,
            $(pub $field: $kind,)*
        }
        impl Default for $name {
            fn default() -> Self {
                Self { struct_size: size_of::<Self>(), ..unsafe { zeroed() } }
            }
        }
    };
}

pub const SLICE_MESH: c_int = 2;

sized!(Slice {
    kind: c_int,
    reserved: [u8; 4],
    dims: usize,
    offsets: *const i64,
    shape: *const i64,
    mesh_dims: usize,
    mesh: *const i64,
    placements: *const Text,
    coordinate: *const i64,
});

sized!(Part {
    key: Text,
    data: *mut c_void,
    dtype: Text,
    dims: usize,
    shape: *const i64,
    strides: *const i64,
    offsets: *const i64,
    global_shape: *const i64,
    slice: *const Slice,
});

sized!(ShareOptions {
    rank: i64,
    world_size: i64,
    run: Text,
    job: Text,
    dtype: Text,
    dtype_overrides: *const Text,
    quantize: Unused,
    group: Unused,
    patience: f64,
    max_snapshots: i64,
    context: Unused,
    provide: Unused,
    parts_changed: Unused,
    copy: bool,
    delta: bool,
    digest: bool,
    replace: bool,
    reserved: [u8; 4],
});

sized!(CallOptions {
    timeout: f64,
    streams: Unused,
    stream_count: usize,
    method: Text,
    notify: Unused,
    notify_size: usize,
    version: *const u64,
});

sized!(Report {
    transport: [c_char; 32],
    method: [c_char; 32],
    useful_bytes: u64,
    wire_bytes: u64,
});

#[link(name = "shardwire")]
extern "C" {
    fn shardwire_error_message() -> Text;

    pub fn shardwire_registry_create(options: Unused, registry: *mut Handle) -> Status;
    pub fn shardwire_registry_address(registry: Handle) -> Text;
    pub fn shardwire_registry_destroy(registry: Handle);
    pub fn shardwire_volume_create(registry: Text, options: Unused, volume: *mut Handle) -> Status;
    pub fn shardwire_volume_destroy(volume: Handle);
    pub fn shardwire_client_create(registry: Text, options: Unused, client: *mut Handle) -> Status;
    pub fn shardwire_client_destroy(client: Handle);

    pub fn shardwire_share_create(
        volume: Handle,
        name: Text,
        parts: *const Part,
        count: usize,
        options: &ShareOptions,
        share: *mut Handle,
    ) -> Status;
    pub fn shardwire_share_retract(share: Handle) -> Status;
    pub fn shardwire_share_publish(share: Handle, version: u64, options: Unused) -> Status;
    pub fn shardwire_share_wait_pulled(
        share: Handle,
        readers: i64,
        options: &CallOptions,
    ) -> Status;
    pub fn shardwire_share_destroy(share: Handle);

    pub fn shardwire_subscribe(
        client: Handle,
        name: Text,
        parts: *const Part,
        count: usize,
        options: Unused,
        subscription: *mut Handle,
    ) -> Status;
    pub fn shardwire_stage_async(
        subscription: Handle,
        options: &CallOptions,
        transfer: *mut Handle,
    ) -> Status;
    pub fn shardwire_commit(subscription: Handle, options: Unused, version: *mut u64) -> Status;
    pub fn shardwire_subscription_destroy(subscription: Handle);
    pub fn shardwire_transfer_wait(transfer: Handle, report: &mut Report) -> Status;
    pub fn shardwire_transfer_destroy(transfer: Handle);
}

/// Destroys its handle when it is dropped.
pub struct Owned {
    pub raw: Handle,
    destroy: unsafe extern "C" fn(Handle),
}

impl Owned {
    pub fn new(
        destroy: unsafe extern "C" fn(Handle),
        create: impl FnOnce(*mut Handle) -> Status,
    ) -> Result<Self, String> {
        let mut raw = std::ptr::null_mut();
        create(&mut raw).check()?;
        Ok(Self { raw, destroy })
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        unsafe { (self.destroy)(self.raw) }
    }
}
