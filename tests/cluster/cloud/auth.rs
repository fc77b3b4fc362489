//! The configuration, the credentials, and where they may go.

use std::time::Duration;

use crate::support::*;

#[tokio::test]
async fn each_setup_error_is_named_on_the_provider_and_the_service_until_it_is_fixed() {
    let (world, azure) = (world(1).await, Azure::start(None).await);
    world.use_azure(&azure, json!({})).await;
    let _operator = world.start_cloud_controller().await;
    world.balance("shop", json!({}), json!({})).await;
    let named = async |cause: &str| {
        held_by(&world, "shop", cause).await;
        assert_eq!(condition_says(&world, &format!("{PROVIDERS}/azure"), "Ready", cause).await["status"], "False");
        warning(&world, "CloudProvider", "azure", cause).await;
    };
    named("the Secret keelson-system/azure-config is absent").await;
    world.set_azure_config("{\n\"tenantId\": \"a\" \"b\"\n}").await;
    named("azure.json in the Secret azure-config: line 2").await;
    assert!(world.api.get(&world.service_path("shop")).await["metadata"]["finalizers"].is_null());
    for (change, cause) in [
        (json!({"location": ""}), "location is missing"),
        (json!({"tenantId": "wrong"}), "SignIn: invalid_request: AADSTS90002"),
        (json!({"aadClientSecret": "expired"}), "SignIn: invalid_client: AADSTS7000222"),
        (json!({"resourceGroup": "absent"}), "ResourceGroupNotFound"),
        (json!({"securityGroupName": "absent"}), "correct securityGroupName"),
    ] {
        world.set_azure_config(merged(azure.config(), change)).await;
        named(cause).await;
    }
    azure.cloud().denied.insert("publicIPAddresses/write".into());
    world.set_azure_config(format!("\u{feff}{:#}\n", azure.config()).replace('\n', "\r\n")).await;
    named("Microsoft.Network/publicIPAddresses/write").await;
    azure.cloud().denied.clear();
    world.address("shop").await;
    condition_says(&world, &format!("{PROVIDERS}/azure"), "Ready", "SignedIn").await;
}

#[tokio::test]
async fn no_credential_is_repeated_even_by_a_server_that_quotes_it() {
    let (world, azure, operator) = world_with_cloud(1).await;
    let served = plain_service(&world, "served").await;
    azure.cloud().inject(|call| {
        call.is_write().then(|| Effect::Reply(Reply::error(400, "Echo", format!("{:?}", call.headers))))
    });
    world.balance("shop", json!({}), json!({})).await;
    held_by(&world, "shop", "Bearer [redacted]").await;
    let mut credentials = Vec::from_iter(std::mem::take(&mut azure.cloud().tokens).into_keys());
    credentials.push(azure.cloud().secret["secret~".len()..][..36].into());
    azure.cloud().inject(|call| (call.method == "POST").then(|| Effect::Reply(Reply::error(400, "Echo", &call.body))));
    azure.cloud().tokens.clear();
    held_by(&world, "shop", "client_secret=[redacted]").await;

    let stored =
        world.plane().kubectl(&["get", "events,services,cloudproviders", "--all-namespaces", "-o", "json"]).unwrap();
    assert!(
        credentials
            .iter()
            .all(|credential| !stored.contains(credential) && !operator.process.log().contains(credential))
    );
    assert_eq!(world.address("served").await, served, "a Service that works is not disturbed");
}

#[tokio::test]
async fn a_token_goes_to_no_other_origin_whatever_a_reply_says() {
    let (world, azure, _operator) = world_with_cloud(1).await;
    let other_origin = Azure::start(None).await;
    azure.cloud().links_to = other_origin.url.clone();
    world.balance("shop", json!({}), json!({})).await;
    held_by(&world, "shop", "CreateOrUpdatePublicIPAddress: Azure's reply points outside").await;
    static_ip(&azure, azure::GROUP, "second-page", json!({}));
    azure.cloud().page_size = 1;
    held_by(&world, "shop", "ListPublicIPAddresses: Azure's reply points outside").await;
    let redirect = Reply::new(307, &Value::Null).with("location", &other_origin.url);
    azure.cloud().refuse("GET", "loadBalancers", redirect);
    held_by(&world, "shop", "TemporaryRedirect").await;
    assert!(other_origin.calls(|_| true).is_empty());
}

#[tokio::test]
async fn workload_identity_works_over_https_and_follows_the_rotated_token() {
    let world = world(1).await;
    let azure = Azure::start(Some(world.folder())).await;
    let token_file = world.folder().join("token");
    std::fs::write(&token_file, format!("{}\n", azure.cloud().secret)).unwrap();
    azure.cloud().token_life = Duration::from_secs(2);
    world.set_azure_config(merged(azure.config(), json!({"aadClientSecret": ""}))).await;
    world.use_azure(&azure, json!({"resyncInterval": "1s"})).await;
    world.balance("shop", json!({}), json!({})).await;
    let (account, identity) = (world.account("cloud").await, ("AZURE_FEDERATED_TOKEN_FILE", token_file.as_path()));

    let without_ca = world.spawn_with(&account, &["operator", "cloud"], &[identity]);
    held_by(&world, "shop", "certificate").await;
    assert!(azure.calls(|_| true).is_empty());
    drop(without_ca);
    world.vacate_lease("cloud").await;

    let _operator = world.spawn_with(
        &account,
        &["operator", "cloud"],
        &[identity, ("SSL_CERT_FILE", azure.authority.as_ref().unwrap())],
    );
    world.address("shop").await;
    std::fs::write(&token_file, "rotated").unwrap();
    azure.cloud().secret = "rotated".into();
    until("a renewal", async || {
        !azure.calls(|call| call.status == 200 && call.body.contains("client_assertion=rotated")).is_empty()
    })
    .await;
    plain_service(&world, "later").await;
}

#[tokio::test]
async fn managed_identity_is_asked_only_when_configured() {
    let (world, azure, _operator) = world_with_cloud(1).await;
    plain_service(&world, "first").await;
    let asked = || azure.calls(|call| call.path.starts_with("/metadata/"));
    assert!(asked().is_empty());
    world
        .set_azure_config(merged(
            azure.config(),
            json!({"useManagedIdentityExtension": true, "userAssignedIdentityID": "mine"}),
        ))
        .await;
    until("the stand-in to be asked", async || !asked().is_empty()).await;
    plain_service(&world, "second").await;
    assert_eq!(asked()[0].query["client_id"], "mine");
}

/// Refuses the first renewal of a managed identity's token, which comes at half of its life.
async fn a_valid_token_outlasts_a_refusal_by_the_metadata_service(status: u16) {
    let (world, azure) = (world(1).await, Azure::start(None).await);
    let is_sign_in = |call: &azure::Call| call.path.starts_with("/metadata/");
    let mut sign_ins = 0;
    azure.cloud().token_life = Duration::from_secs(16);
    azure.cloud().inject(move |call| {
        sign_ins += usize::from(is_sign_in(call));
        (is_sign_in(call) && sign_ins == 2).then(|| Effect::Reply(Reply::new(status, &Value::Null)))
    });
    world.set_azure_config(merged(azure.config(), json!({"useManagedIdentityExtension": true}))).await;
    world.use_azure(&azure, json!({"resyncInterval": "1s"})).await;
    let _operator = world.start_cloud_controller().await;

    until("another try", async || azure.calls(is_sign_in).len() > 2).await;
    let calls = azure.calls(|_| true);
    let refused = calls.iter().position(|call| is_sign_in(call) && call.status == status).unwrap();
    assert!(!is_sign_in(&calls[refused + 1]) && calls[refused + 1].status != 401, "the old token is used meanwhile");
}

#[tokio::test]
async fn a_404_from_the_metadata_service_passes() {
    a_valid_token_outlasts_a_refusal_by_the_metadata_service(404).await;
}

#[tokio::test]
async fn a_410_from_the_metadata_service_passes() {
    a_valid_token_outlasts_a_refusal_by_the_metadata_service(410).await;
}

#[tokio::test]
async fn every_call_goes_to_the_networks_subscription_but_not_to_another_tenant() {
    let (world, azure) = (world(1).await, Azure::start(None).await);
    let split = json!({"subscriptionId": "of-the-machines", "networkResourceSubscriptionID": azure::SUBSCRIPTION});
    let config = |tenant| merged(merged(azure.config(), split.clone()), json!({"networkResourceTenantID": tenant}));
    world.set_azure_config(config("another")).await;
    world.use_azure(&azure, json!({})).await;
    let _operator = world.start_cloud_controller().await;
    world.balance("public", json!({}), json!({})).await;
    held_by(&world, "public", "a second tenant is not supported").await;

    world.set_azure_config(config(azure::TENANT)).await;
    world.balance("internal", json!({"azure-load-balancer-internal": "true"}), json!({})).await;
    world.address("public").await;
    world.address("internal").await;
    assert!(azure.calls(|call| format!("{}{}", call.path, call.body).contains("of-the-machines")).is_empty());
}
