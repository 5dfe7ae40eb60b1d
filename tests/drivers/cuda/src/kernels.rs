//! Kernels that are built in. Any module loads, and has all of them.
//!
//! | Kernel | For each `i` below `n` that has a thread |
//! |---|---|
//! | `add_one(unsigned *data, unsigned n)` | `data[i] += 1` |
//! | `multiply(const unsigned *x, const unsigned *y, unsigned *z, unsigned n)` | `z[i] = x[i] * y[i]` |
//! | `saxpy(float a, const float *x, float *y, unsigned n)` | `y[i] = a * x[i] + y[i]` |
//!
//! Like all work they run late. One that leaves the driver's memory loses the device.

use std::sync::Arc;

use simdrv_core::{DriverError, Memory};
use simdrv_gpu::{In, Kernel, Operation, Out, Outcome, Status};

use crate::CUDA;

/// Binds a launch's arguments and its number of threads.
type Bind = fn(&Arguments, usize) -> Outcome<Kernel>;

/// A function's handle is its place here, plus 1.
const KERNELS: [(&str, Bind); 3] = [("add_one", add_one), ("multiply", multiply), ("saxpy", saxpy)];

/// One pointer to each argument.
#[repr(transparent)]
struct Arguments(In<*const u8>);

impl Arguments {
    fn get<T: Copy>(&self, index: usize) -> Outcome<T> {
        // SAFETY: the launch passes the arguments that the kernel declares.
        Ok(unsafe { self.0.get(index)?.cast::<T>().read_unaligned() })
    }
}

fn words(memory: &Memory, address: usize, count: usize) -> Result<Vec<[u8; 4]>, DriverError> {
    if count != 0 && (memory.block_at(address).is_none() || !address.is_multiple_of(4)) {
        return Err(DriverError::Invalid);
    }
    Ok(memory.read(address, count * 4)?.as_chunks().0.to_vec())
}

fn add_one(arguments: &Arguments, threads: usize) -> Outcome<Kernel> {
    let (data, count) = (arguments.get(0)?, threads.min(arguments.get::<u32>(1)? as usize));
    let run = move |memory: &Memory| {
        let values = words(memory, data, count)?.into_iter().map(u32::from_ne_bytes);
        let sums: Vec<_> = values.map(|value| value.wrapping_add(1).to_ne_bytes()).collect();
        memory.write(data, sums.as_flattened())
    };
    Ok(Kernel { uses: vec![(data, count * 4)], run: Arc::new(run) })
}

fn multiply(arguments: &Arguments, threads: usize) -> Outcome<Kernel> {
    let (x, y, z) = (arguments.get(0)?, arguments.get(1)?, arguments.get(2)?);
    let count = threads.min(arguments.get::<u32>(3)? as usize);
    let run = move |memory: &Memory| {
        let pairs = words(memory, x, count)?.into_iter().zip(words(memory, y, count)?);
        let products =
            pairs.map(|(x, y)| u32::from_ne_bytes(x).wrapping_mul(u32::from_ne_bytes(y)));
        memory.write(z, products.map(u32::to_ne_bytes).collect::<Vec<_>>().as_flattened())
    };
    Ok(Kernel { uses: [x, y, z].map(|at| (at, count * 4)).into(), run: Arc::new(run) })
}

fn saxpy(arguments: &Arguments, threads: usize) -> Outcome<Kernel> {
    let (a, x, y) = (arguments.get::<f32>(0)?, arguments.get(1)?, arguments.get(2)?);
    let count = threads.min(arguments.get::<u32>(3)? as usize);
    let run = move |memory: &Memory| {
        let pairs = words(memory, x, count)?.into_iter().zip(words(memory, y, count)?);
        let sums = pairs.map(|(x, y)| a * f32::from_ne_bytes(x) + f32::from_ne_bytes(y));
        memory.write(y, sums.map(f32::to_ne_bytes).collect::<Vec<_>>().as_flattened())
    };
    Ok(Kernel { uses: vec![(x, count * 4), (y, count * 4)], run: Arc::new(run) })
}

simdrv_gpu::export! { CUDA:
    cuModuleLoadData(module: Out<usize>, _image: usize) = |call| module.set(call.current()?.0);
    cuModuleUnload(_module: usize) = |call| call.current().map(drop);
    cuModuleGetFunction(function: Out<usize>, _module: usize, name: In<u8>) = |call| {
        call.current()?;
        let name = (0..).map_while(|at| name.get(at).ok().filter(|&byte| byte != 0));
        let found = KERNELS.iter().position(|(known, _)| name.clone().eq(known.bytes()));
        function.set(found.ok_or(Status::NOT_FOUND)? + 1)
    };
    cuLaunchKernel(
        function: usize, grid_x: u32, grid_y: u32, grid_z: u32, block_x: u32, block_y: u32,
        block_z: u32, _shared: u32, stream: usize, arguments: Arguments, _extra: usize
    ) = |call| {
        let sides = [grid_x, grid_y, grid_z, block_x, block_y, block_z];
        call.require(!sides.contains(&0), "with no threads")?;
        let (_, bind) = KERNELS.get(function.wrapping_sub(1)).ok_or(Status::INVALID_HANDLE)?;
        let kernel = bind(&arguments, grid_x as usize * block_x as usize)?;
        call.enqueue(stream, Operation::Kernel(kernel))
    };
}
