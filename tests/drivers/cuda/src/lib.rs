//! A strict simulated `libcuda.so.1`.

use simdrv_core::{Driver, Fault};

static DRIVER: Driver = Driver::new("cuda");
simdrv_core::export_control!(DRIVER);

#[unsafe(no_mangle)]
extern "C" fn cuInit(flags: u32) -> i32 {
    match DRIVER.enter("cuInit") {
        Ok(mut machine) if flags != 0 => {
            machine.violation("cuInit with flags");
            1
        }
        Ok(machine) if machine.device_count() == 0 => 100,
        Ok(_) => 0,
        Err(Fault::Code(code)) => code as i32,
        Err(_) => 4,
    }
}
