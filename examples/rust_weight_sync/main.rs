//! Two trainer processes hold the rows of a weight, and a worker follows half of its columns through
//! three versions. After the first, only the elements that have changed are sent.

mod ffi;

use ffi::*;
use std::ffi::{CStr, CString};
use std::process::Command;
use std::ptr::null;

type Outcome = Result<(), Box<dyn std::error::Error>>;

const SIDE: i64 = 256;
const HALF: i64 = SIDE / 2;
const VERSIONS: u64 = 3;

macro_rules! text {
    ($literal:literal) => {
        concat!($literal, "\0").as_ptr().cast()
    };
}

/// Each step of training changes the diagonal.
fn weight(version: u64, row: i64, column: i64) -> f32 {
    if row == column {
        -(version as f32)
    } else {
        (row * SIDE + column) as f32
    }
}

/// What one of two ranks holds when the weight is cut along `dim`.
struct Shard {
    dim: usize,
    rank: i64,
    values: Vec<f32>,
}

impl Shard {
    fn new(dim: usize, rank: i64) -> Self {
        let values = vec![0.0; (HALF * SIDE) as usize];
        Self { dim, rank, values }
    }

    fn expected(&self, version: u64) -> Vec<f32> {
        let mut ranges = [0..SIDE, 0..SIDE];
        ranges[self.dim] = self.rank * HALF..(self.rank + 1) * HALF;
        let [rows, columns] = ranges;
        let row_of = |row| columns.clone().map(move |at| weight(version, row, at));
        rows.flat_map(row_of).collect()
    }

    /// The library copies the description, and goes on using only the values.
    fn describe<T>(&mut self, take: impl FnOnce(&Part) -> T) -> T {
        let placements: [Text; 2] = [text!("S(0)"), text!("S(1)")];
        let (mesh, global_shape) = ([2], [SIDE, SIDE]);
        let mut shape = global_shape;
        shape[self.dim] = HALF;
        let slice = Slice {
            kind: SLICE_MESH,
            dims: 2,
            mesh_dims: 1,
            mesh: mesh.as_ptr(),
            placements: &placements[self.dim],
            coordinate: &self.rank,
            ..Default::default()
        };
        take(&Part {
            key: text!("w"),
            data: self.values.as_mut_ptr().cast(),
            dtype: text!("float32"),
            dims: 2,
            shape: shape.as_ptr(),
            global_shape: global_shape.as_ptr(),
            slice: &slice,
            ..Default::default()
        })
    }
}

fn within_a_minute() -> CallOptions {
    CallOptions {
        timeout: 60.0,
        ..Default::default()
    }
}

unsafe fn train(registry: &CStr, rank: i64) -> Outcome {
    // Declared first, so that it outlives the share.
    let mut rows = Shard::new(0, rank);
    let volume = Owned::new(shardwire_volume_destroy, |made| {
        shardwire_volume_create(registry.as_ptr(), null(), made)
    })?;
    let options = ShareOptions {
        rank,
        world_size: 2,
        delta: true,
        ..Default::default()
    };
    let share = Owned::new(shardwire_share_destroy, |made| {
        rows.describe(|part| {
            shardwire_share_create(volume.raw, text!("policy"), part, 1, &options, made)
        })
    })?;

    let call = within_a_minute();
    for version in 1..=VERSIONS {
        let next = rows.expected(version);
        shardwire_share_retract(share.raw).check()?;
        rows.values.copy_from_slice(&next);
        shardwire_share_publish(share.raw, version, null()).check()?;
        shardwire_share_wait_pulled(share.raw, 1, &call).check()?;
    }
    Ok(())
}

unsafe fn infer() -> Outcome {
    let registry = Owned::new(shardwire_registry_destroy, |made| {
        shardwire_registry_create(null(), made)
    })?;
    let address = CStr::from_ptr(shardwire_registry_address(registry.raw));
    let mut trainers = Vec::new();
    for rank in ["0", "1"] {
        let mut command = Command::new(std::env::current_exe()?);
        trainers.push(command.args([address.to_str()?, rank]).spawn()?);
    }

    let mut columns = Shard::new(1, 1);
    let client = Owned::new(shardwire_client_destroy, |made| {
        shardwire_client_create(address.as_ptr(), null(), made)
    })?;
    let policy = Owned::new(shardwire_subscription_destroy, |made| {
        columns.describe(|part| {
            shardwire_subscribe(client.raw, text!("policy"), part, 1, null(), made)
        })
    })?;

    for version in 1..=VERSIONS {
        let call = CallOptions {
            version: &version,
            ..within_a_minute()
        };
        let mut report = Report::default();
        let mut live = 0;
        let staging = Owned::new(shardwire_transfer_destroy, |made| {
            shardwire_stage_async(policy.raw, &call, made)
        })?;
        // An engine would go on generating here, with the version before.
        shardwire_transfer_wait(staging.raw, &mut report).check()?;
        shardwire_commit(policy.raw, null(), &mut live).check()?;

        println!("version {live}: {} bytes sent", report.wire_bytes);
        assert!(columns.values == columns.expected(version));
        assert!(version == 1 || report.wire_bytes < report.useful_bytes / 10);
    }
    // The subscription counts for the trainers' last wait only while it is open.
    for mut trainer in trainers {
        assert!(trainer.wait()?.success());
    }
    Ok(())
}

fn main() -> Outcome {
    match &std::env::args().collect::<Vec<_>>()[1..] {
        [] => unsafe { infer() },
        [registry, rank] => unsafe { train(&CString::new(registry.as_str())?, rank.parse()?) },
        _ => Err("run it with no arguments".into()),
    }
}
