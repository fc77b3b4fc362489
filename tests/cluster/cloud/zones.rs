//! The availability zones of internal frontends.

use crate::support::*;

fn internal() -> Value {
    json!({"azure-load-balancer-internal": "true"})
}

async fn zones_of(world: &World, azure: &Azure, service: &str) -> Value {
    let ip = world.address(service).await;
    let balancers = azure.cloud().all("loadBalancers");
    let mut frontends = balancers.iter().flat_map(|balancer| children(balancer, "frontendIPConfigurations"));
    frontends.find(|frontend| frontend["properties"]["privateIPAddress"] == ip).unwrap()["zones"].clone()
}

#[tokio::test]
async fn a_new_internal_frontend_gets_the_regions_zones_and_an_old_one_keeps_what_it_has() {
    let (world, azure, _operator) = world_with_cloud(1).await;
    let reads = || azure.calls(|call| call.path.ends_with("/providers/Microsoft.Network")).len();
    plain_service(&world, "public").await;
    assert_eq!(reads(), 0);

    let zones = std::mem::take(&mut azure.cloud().zones);
    world.balance("old", internal(), json!({})).await;
    assert!(zones_of(&world, &azure, "old").await.is_null());
    azure.cloud().zones = zones;
    world.balance("new", internal(), json!({})).await;
    assert_eq!(zones_of(&world, &azure, "new").await, json!(["1", "2", "3"]));

    let before = reads();
    for service in ["old", "new"] {
        let ip = world.address(service).await;
        world.balance(service, internal(), json!({"loadBalancerIP": ip, "ports": [{"port": 81}]})).await;
        until("the new port", async || azure.cloud().route_to(&ip, "Tcp", 81).is_some()).await;
    }
    assert_eq!((reads(), azure.calls(|call| call.status == 400).len()), (before, 0));
}

#[tokio::test]
async fn a_frontend_waits_for_the_zones_unless_the_role_may_not_read_them() {
    let (world, azure, _operator) = world_with_cloud(1).await;
    azure.cloud().inject(|call| {
        let is_for_zones = call.path.ends_with("/providers/Microsoft.Network");
        is_for_zones.then(|| Effect::Reply(Reply::error(500, "InternalServerError", "Not now.")))
    });
    world.balance("patient", internal(), json!({})).await;
    held_by(&world, "patient", "GetZones: InternalServerError").await;
    plain_service(&world, "public").await;
    assert_eq!(resource_counts(&azure), [1, 1, 1]);
    azure.cloud().heal();
    assert_eq!(zones_of(&world, &azure, "patient").await, json!(["1", "2", "3"]));

    azure.cloud().denied.insert("subscriptions/providers/read".into());
    world.balance("narrow", internal(), json!({})).await;
    assert!(zones_of(&world, &azure, "narrow").await.is_null());
    let event = warning(&world, "Service", "narrow", "GetZones: AuthorizationFailed").await;
    assert_says(text(&event["message"]), &["without zones", "subscriptions/providers/read"]);
}
