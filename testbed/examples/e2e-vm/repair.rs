//! A StatefulSet's node is frozen, and then the other is cut off. Each is power-cycled through a Redfish front for QEMU.
//!
//! The pod writes its UID to its machine's serial console, which shows when it ran whatever the network does.

use std::{sync::Arc, time::Instant};

use futures::FutureExt;
use keelson_testbed::{
    api::{POWERS, REQUESTS, items, text},
    bmc::Bmc,
    real_nodes::{BUSYBOX, RealCluster, vm::Vm},
    repair::is_out_of_service,
    wait::until,
    workloads::{deployment, merged, service},
};
use serde_json::{Value, json};

const POD: &str = "/api/v1/namespaces/default/pods/db-0";

async fn install(cluster: &RealCluster) -> Vec<Bmc> {
    cluster.helm("upgrade keelson charts/keelson --reuse-values --set power.enabled=true --timeout=30m");
    let mut bmcs = Vec::new();
    for (node, vm) in cluster.nodes.iter().zip(cluster.vms()) {
        let (uuid, folder) = (vm.uuid(), cluster.processes().folder().join(format!("bmc-{}", node.name)));
        std::fs::create_dir(&folder).unwrap();
        let switch = move |is_on| {
            vm.set_power(is_on);
            std::future::ready(()).boxed()
        };
        let bmc = Bmc::start(&cluster.gateway, Some(&folder), &uuid, Arc::new(switch)).await;
        let authority = std::fs::read_to_string(folder.join("ca.crt")).unwrap();
        cluster.api.node_power(&node.name, json!({"url": bmc.url, "caBundle": authority})).await;
        cluster.api.power_reaches(&node.name, "Matched").await;
        bmcs.push(bmc);
    }
    cluster.kubectl("apply -f examples/repair/node-problem-detector.yaml");

    let script = "httpd -p 80 -h /www; while echo writer $UID >/dev/ttyS0; do sleep 0.3; done";
    let container = json!({
        "name": "app", "image": BUSYBOX, "imagePullPolicy": "Never", "command": ["sh", "-c", script],
        "env": [{"name": "UID", "valueFrom": {"fieldRef": {"fieldPath": "metadata.uid"}}}],
        "securityContext": {"privileged": true},
        "readinessProbe": {"httpGet": {"port": 80}, "periodSeconds": 2, "timeoutSeconds": 10},
    });
    let pods = json!({"kind": "StatefulSet", "spec": {"template": {"spec": {"containers": [container]}}}});
    for object in [merged(deployment("db", 1), pods), service("db")] {
        cluster.api.apply(merged(object, json!({"metadata": {"namespace": "default"}}))).await;
    }
    bmcs
}

/// A pod other than `old` that answers through its Service.
async fn serving_pod(cluster: &RealCluster, old: &Value) -> Value {
    let service = cluster.api.get("/api/v1/namespaces/default/services/db").await;
    let get = format!("timeout 5 busybox wget -q -O /dev/null http://{}/", text(&service["spec"]["clusterIP"]));
    until("the pod to serve", async || {
        let pod = cluster.api.get(POD).await;
        let is_new =
            pod["metadata"]["uid"] != old["metadata"]["uid"] && pod["status"]["containerStatuses"][0]["ready"] == true;
        (is_new && cluster.probe.as_ref()?.command(&get).output().unwrap().status.success()).then_some(pod)
    })
    .await
}

async fn repair(cluster: &RealCluster, bmcs: &[Bmc], is_frozen: bool) {
    // Both replicas of a controller are on one node after the other's repair, and that node is about to go.
    cluster.kubectl("-n keelson-system rollout restart deployment/keelson-reboot deployment/keelson-power");
    cluster.settle().await;
    let old = serving_pod(cluster, &Value::Null).await;
    let index = cluster.nodes.iter().position(|node| old["spec"]["nodeName"] == node.name).unwrap();
    let (node, vm, bmc): (_, Vm, _) = (&cluster.nodes[index], cluster.vms().remove(index), &bmcs[index]);
    let writes = |index: usize, pod: &Value| cluster.console(index).matches(text(&pod["metadata"]["uid"])).count();
    until("the pod's writes", async || writes(index, &old) > 0).await;
    let (boots, resets) = (node.boots(), bmc.resets().len());
    node.run("sync");

    let began = Instant::now();
    let seconds = || began.elapsed().as_secs_f64();
    if is_frozen {
        vm.freeze()
    } else {
        vm.set_cut_off(true)
    }
    until("Kubernetes to notice", async || cluster.ready_boot(node).await.is_none()).await;
    let (noticed, writes_when_noticed) = (seconds(), writes(index, &old));
    until("the old pod to go", async || {
        let (is_tainted, pod) = (is_out_of_service(&cluster.api.get(&node.path()).await), cluster.api.get(POD).await);
        let has_gone = pod["metadata"]["uid"] != old["metadata"]["uid"];
        assert!(
            !(is_tainted || has_gone) || bmc.resets().len() > resets,
            "the node lost its pod before it was switched off"
        );
        has_gone
    })
    .await;
    let (deleted, last_writes) = (seconds(), writes(index, &old));
    assert_eq!(last_writes > writes_when_noticed, !is_frozen, "a machine that is only cut off goes on writing");
    let new = serving_pod(cluster, &old).await;
    println!(
        "Not Ready after {noticed:.0} s, the pod deleted after {deleted:.0} s, and serving elsewhere after {:.0} s.",
        seconds()
    );
    assert_ne!(new["spec"]["nodeName"], old["spec"]["nodeName"]);
    until("the new pod's writes", async || writes(1 - index, &new) > 0).await;
    assert_eq!(writes(index, &old), last_writes, "the old pod wrote after it was deleted");

    vm.set_cut_off(false);
    until("the repair to end", async || {
        let request =
            cluster.api.list(&format!("{REQUESTS}?fieldSelector=spec.nodeName%3D{}", node.name)).await.pop()?;
        assert_ne!(request["status"]["phase"], "Failed", "{request}");
        (request["status"]["reason"] == "PowerCycled" && request["status"]["phase"] == "Succeeded").then_some(())
    })
    .await;
    println!("The node is back, and its turn over, after {:.0} s.", seconds());
    let (object, power) =
        (cluster.api.get(&node.path()).await, cluster.api.get(&format!("{POWERS}/{}", node.name)).await);
    let marks = json!([object["metadata"]["labels"], object["metadata"]["annotations"]]).to_string();
    assert!(
        !marks.contains("keelson.dev") && object["spec"]["unschedulable"] != true && !is_out_of_service(&object),
        "{object}"
    );
    assert!(items(&power["metadata"]["finalizers"]).is_empty(), "{power}");
    assert_eq!((node.boots(), &bmc.resets()[resets..]), (boots + 1, &["ForceOff".to_owned(), "On".into()][..]));
    assert_eq!(writes(index, &old), last_writes, "the old pod ran again after the boot");
}

pub async fn dead_nodes_are_power_cycled(cluster: &RealCluster) {
    let bmcs = install(cluster).await;
    for (title, is_frozen) in [("A frozen machine.", true), ("A machine that has lost its network.", false)] {
        println!("{title}");
        repair(cluster, &bmcs, is_frozen).await;
    }
    println!("{}", cluster.keelson("history").stdout);
}
