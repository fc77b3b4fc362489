//! `make chaos`: every controller but surge at work on a real control plane, while everything around them fails.

mod hanging;
mod observer;
mod replicas;
mod work;

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use keelson_testbed::{World, flaky_proxy::FlakyProxy};
use tokio::{task::JoinSet, time::sleep};

use self::{hanging::HangingMachine, observer::Observer, replicas::Replicas, work::Work};

const NODES: usize = 8;
const SLOTS: usize = 2;

#[tokio::main]
async fn main() {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let length = Duration::from_secs(60 * arguments[1].parse::<u64>().expect("a number of minutes"));
    let seed = std::env::var("KEELSON_SEED").map_or(1, |seed| seed.parse().expect("a number"));
    let mut world = World::new(&arguments[0], NODES).await;
    let proxy = FlakyProxy::start(&mut world, seed).await;
    let hanging = HangingMachine::add(&mut world).await;
    for machine in &world.machines {
        machine.set_boot_time(Duration::from_secs(2));
        machine.start_agent().await;
    }
    let mut kubelets = JoinSet::new();
    for machine in world.machines.clone() {
        kubelets.spawn(async move {
            loop {
                sleep(Duration::from_secs(10)).await;
                machine.correct_unknown_status().await;
            }
        });
    }
    let (mut replicas, observer) = (Replicas::start(&world).await, Observer::start(&world, &hanging));
    let mut work = Work::start(&world, seed).await;

    let (end, mut rng, mut faults) = (Instant::now() + length, fastrand::Rng::with_seed(seed), BTreeMap::new());
    let disrupt = async {
        while Instant::now() < end {
            proxy.set([0, 10, 30, 100][rng.usize(..4)]);
            *faults.entry(replicas.inject_fault(&mut rng).await).or_insert(0) += 1;
            sleep(Duration::from_secs(rng.u64(2..10))).await;
            replicas.sample_memory();
        }
    };
    let keep_working = async {
        while Instant::now() < end {
            work.go_on().await;
            hanging.hang_if_repaired(&world).await;
            observer.check();
            sleep(Duration::from_secs(2)).await;
        }
    };
    tokio::join!(disrupt, keep_working);
    proxy.set(0);
    println!("{faults:?}\n{:?}", proxy.counts());

    work.finish().await;
    observer.conclude(&work).await;
    replicas.conclude();
    println!("No rule was broken.");
}
