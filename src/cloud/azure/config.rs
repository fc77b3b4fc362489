//! The stock `azure.json`. Pure. No message quotes a credential, and nothing that holds one has `Debug`.

use std::collections::BTreeMap;

use keelson_api::cloud_provider::AzureSpec;
use serde_json::Value;

use super::{
    annotations::{AnnotationProblem, tags},
    location::AzureLocation,
    names::is_reserved_tag,
    resource::is_name,
};
use crate::{http::client::Origin, manifest};

/// Name, Resource Manager and sign-in host.
const CLOUDS: [(&str, &str, &str); 3] = [
    ("AzurePublicCloud", "https://management.azure.com", "https://login.microsoftonline.com"),
    ("AzureChinaCloud", "https://management.chinacloudapi.cn", "https://login.chinacloudapi.cn"),
    ("AzureUSGovernmentCloud", "https://management.usgovcloudapi.net", "https://login.microsoftonline.us"),
];
const INSTANCE_METADATA: &str = "http://169.254.169.254";

pub struct AzureConfig {
    pub access: ArmAccess,
    pub placement: AzureLocation,
}

pub struct ArmAccess {
    pub resource_manager: String,
    pub credential: Credential,
}

pub enum Credential {
    Application {
        authority: String,
        tenant: String,
        client: String,
        client_auth: ClientAuth,
    },
    /// `identity` is a client id or a resource id. Absent: the machine's own.
    Managed {
        endpoint: String,
        identity: Option<String>,
    },
}

pub enum ClientAuth {
    Secret(String),
    TokenFile(String),
}

#[derive(Debug, thiserror::Error)]
pub enum AzureConfigError {
    #[error("azure.json in the Secret {secret}: {source}")]
    File { secret: String, source: AzureJsonError },
    #[error("spec.azure.{0} must be an https URL with no query; plain http is for loopback only")]
    Endpoint(&'static str),
}

/// Variants hold the name of a key, and never its value.
#[derive(Debug, thiserror::Error)]
pub enum AzureJsonError {
    #[error(transparent)]
    Syntax(manifest::SettingsError),
    #[error("{0} is missing; add it")]
    Missing(&'static str),
    #[error("{0} must be text; put it in quotes")]
    NotText(&'static str),
    #[error("{0} must be a plain Azure name, not a path or a URL")]
    NotAName(&'static str),
    #[error("{0} must be true or false")]
    NotABool(&'static str),
    #[error("cloud must be one of {clouds}, unless spec.azure.{0} is set", clouds = CLOUDS.map(|cloud| cloud.0).join(", "))]
    UnknownCloud(&'static str),
    #[error("loadBalancerSku must be standard, or absent")]
    Sku,
    #[error(
        "networkResourceTenantID differs from tenantId, and a second tenant is not supported; \
         remove it, and sign in with an identity of the network's tenant"
    )]
    SecondTenant,
    #[error("tags: {0}")]
    Tags(AnnotationProblem),
    #[error("workload identity needs aadFederatedTokenFile, or AZURE_FEDERATED_TOKEN_FILE on the pod")]
    NoTokenFile,
    #[error(
        "it has no way to sign in; set aadClientSecret, useFederatedWorkloadIdentityExtension or \
         useManagedIdentityExtension (certificates are not supported)"
    )]
    NoCredential,
}

/// The file's keys, in lower case: the stock provider's docs spell them in several ways.
struct AzureJson(BTreeMap<String, Value>);

impl AzureJson {
    fn text(&self, key: &'static str) -> Result<Option<String>, AzureJsonError> {
        match self.0.get(&key.to_lowercase()) {
            None | Some(Value::Null) => Ok(None),
            Some(Value::String(text)) => Ok(Some(text.trim().to_owned()).filter(|text| !text.is_empty())),
            Some(_) => Err(AzureJsonError::NotText(key)),
        }
    }

    fn name(&self, key: &'static str) -> Result<Option<String>, AzureJsonError> {
        match self.text(key)? {
            Some(name) if !is_name(&name) => Err(AzureJsonError::NotAName(key)),
            name => Ok(name),
        }
    }

    fn required(&self, key: &'static str) -> Result<String, AzureJsonError> {
        self.name(key)?.ok_or(AzureJsonError::Missing(key))
    }

    fn is_on(&self, key: &'static str) -> Result<bool, AzureJsonError> {
        let value = self.0.get(&key.to_lowercase()).filter(|value| !value.is_null());
        let switch = |value: &Value| value.as_bool().or_else(|| value.as_str()?.to_lowercase().parse().ok());
        value.map_or(Some(false), switch).ok_or(AzureJsonError::NotABool(key))
    }
}

pub fn read(
    spec: &AzureSpec,
    bytes: &[u8],
    environment: impl Fn(&str) -> Option<String>,
) -> Result<AzureConfig, AzureConfigError> {
    let in_file = |source| AzureConfigError::File { secret: spec.config_secret.clone(), source };
    let keys = manifest::settings(bytes).map_err(|error| in_file(AzureJsonError::Syntax(error)))?;
    let file = AzureJson(keys.into_iter().map(|(key, value)| (key.to_lowercase(), value)).collect());
    let environment = |name: &str| environment(name).filter(|value| !value.is_empty());

    let named = file.text("cloud").map_err(in_file)?.unwrap_or_else(|| CLOUDS[0].0.into());
    let is_named =
        |name: &str| [name, name.trim_end_matches("Cloud")].iter().any(|name| name.eq_ignore_ascii_case(&named));
    let cloud = CLOUDS.iter().find(|(name, ..)| is_named(name));
    let endpoint = |field: &'static str, given: Option<String>, stock: Option<&str>| {
        let unknown = || in_file(AzureJsonError::UnknownCloud(field));
        checked(field, &given.or(stock.map(Into::into)).ok_or_else(unknown)?)
    };
    let resource_manager =
        endpoint("resourceManagerEndpoint", spec.resource_manager_endpoint.clone(), cloud.map(|cloud| cloud.1))?;
    let placement = placement(&file).map_err(in_file)?;
    refuse_second_tenant(&file, &environment).map_err(in_file)?;

    let token_file = token_file(&file, &environment).map_err(in_file)?;
    let credential = if token_file.is_none() && file.is_on("useManagedIdentityExtension").map_err(in_file)? {
        let given = spec.managed_identity_endpoint.as_deref().map(|url| checked("managedIdentityEndpoint", url));
        let endpoint = given.transpose()?.unwrap_or_else(|| INSTANCE_METADATA.into());
        Credential::Managed { endpoint, identity: file.text("userAssignedIdentityID").map_err(in_file)? }
    } else {
        let given = spec.authority_host.clone().or_else(|| environment("AZURE_AUTHORITY_HOST"));
        let authority = endpoint("authorityHost", given, cloud.map(|cloud| cloud.2))?;
        application(&file, authority, token_file, &environment).map_err(in_file)?
    };
    Ok(AzureConfig { access: ArmAccess { resource_manager, credential }, placement })
}

fn checked(field: &'static str, url: &str) -> Result<String, AzureConfigError> {
    match Origin::of(url) {
        Some(origin) if origin.is_private() && !url.contains(['?', '#']) => Ok(url.trim_end_matches('/').into()),
        _ => Err(AzureConfigError::Endpoint(field)),
    }
}

fn refuse_second_tenant(file: &AzureJson, environment: &impl Fn(&str) -> Option<String>) -> Result<(), AzureJsonError> {
    let Some(of_network) = file.text("networkResourceTenantID")? else { return Ok(()) };
    match environment("AZURE_TENANT_ID").or(file.text("tenantId")?) {
        Some(tenant) if tenant.eq_ignore_ascii_case(&of_network) => Ok(()),
        _ => Err(AzureJsonError::SecondTenant),
    }
}

fn token_file(
    file: &AzureJson,
    environment: &impl Fn(&str) -> Option<String>,
) -> Result<Option<String>, AzureJsonError> {
    match environment("AZURE_FEDERATED_TOKEN_FILE") {
        None if file.is_on("useFederatedWorkloadIdentityExtension")? => {
            file.text("aadFederatedTokenFile")?.map(Some).ok_or(AzureJsonError::NoTokenFile)
        }
        injected => Ok(injected),
    }
}

fn application(
    file: &AzureJson,
    authority: String,
    token_file: Option<String>,
    environment: &impl Fn(&str) -> Option<String>,
) -> Result<Credential, AzureJsonError> {
    let secret = environment("AZURE_CLIENT_SECRET").or(file.text("aadClientSecret")?);
    let client_auth =
        token_file.map(ClientAuth::TokenFile).or(secret.map(ClientAuth::Secret)).ok_or(AzureJsonError::NoCredential)?;
    let either = |variable, key| environment(variable).map_or_else(|| file.required(key), Ok);
    let (tenant, client) = (either("AZURE_TENANT_ID", "tenantId")?, either("AZURE_CLIENT_ID", "aadClientId")?);
    Ok(Credential::Application { authority, tenant, client, client_auth })
}

fn placement(file: &AzureJson) -> Result<AzureLocation, AzureJsonError> {
    if file.text("loadBalancerSku")?.is_some_and(|sku| !sku.eq_ignore_ascii_case("standard")) {
        return Err(AzureJsonError::Sku);
    }
    let (subscription, group) = (file.required("subscriptionId")?, file.required("resourceGroup")?);
    // All that Keelson reads or makes is a network resource.
    let subscription = file.name("networkResourceSubscriptionID")?.unwrap_or(subscription);
    let group_of = |key| file.name(key).map(|named| named.unwrap_or_else(|| group.clone()));
    let location = file.text("location")?.ok_or(AzureJsonError::Missing("location"))?;
    let mut all_tags = tags(&file.text("tags")?.unwrap_or_default()).map_err(AzureJsonError::Tags)?;
    let mapped = file.0.get("tagsmap").and_then(Value::as_object).into_iter().flatten();
    all_tags
        .extend(mapped.map(|(key, value)| (key.clone(), value.as_str().map_or_else(|| value.to_string(), Into::into))));
    all_tags.retain(|key, _| !is_reserved_tag(key));
    let security_group = group_of("securityGroupResourceGroup")?;
    Ok(AzureLocation {
        subscription,
        location: location.to_lowercase().replace(' ', ""),
        balancer_group: group_of("loadBalancerResourceGroup")?,
        network: (group_of("vnetResourceGroup")?, file.required("vnetName")?),
        subnet: file.name("subnetName")?,
        security_group: file.name("securityGroupName")?.map(|name| (security_group, name)),
        tags: all_tags,
        group,
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    const SECRET: &str = "s3cr3t~value";

    fn file(changes: Value) -> String {
        let mut file = json!({"tenantID": "t", "subscriptionId": "s", "resourceGroup": "g", "location": "West Europe",
            "vnetName": "v", "aadClientId": "c", "aadClientSecret": SECRET, "vmType": "vmss"});
        file.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        serde_json::to_string_pretty(&file).unwrap()
    }

    fn parsed(bytes: impl AsRef<[u8]>) -> Result<AzureConfig, AzureConfigError> {
        read(&AzureSpec::default(), bytes.as_ref(), |_| None)
    }

    #[test]
    fn the_file_reads_the_same_however_it_was_saved() {
        let clean = file(json!({}));
        let yaml = serde_saphyr::to_string(&serde_json::from_str::<Value>(&clean).unwrap()).unwrap();
        let utf16: Vec<u8> = format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in [
            format!("\u{feff}{}", clean.replace('\n', "\r\n")).into_bytes(),
            format!("---\n{yaml}---\n").into_bytes(),
            utf16,
        ] {
            let placement = parsed(bytes).map(|config| config.placement).unwrap();
            assert_eq!((placement.location.as_str(), placement.network), ("westeurope", ("g".into(), "v".into())));
        }
    }

    #[test]
    fn sovereign_clouds_have_their_own_hosts() {
        let ArmAccess { resource_manager, credential } =
            parsed(file(json!({"cloud": "AZURECHINACLOUD"}))).unwrap().access;
        assert_eq!(resource_manager, "https://management.chinacloudapi.cn");
        assert!(
            matches!(credential, Credential::Application { authority, .. } if authority == "https://login.chinacloudapi.cn")
        );
    }

    #[test]
    fn the_metadata_service_is_never_a_fallback() {
        let refusal = parsed(file(json!({"aadClientSecret": ""}))).err().unwrap().to_string();
        assert!(refusal.contains("no way to sign in"), "{refusal}");
    }

    #[test]
    fn the_injected_token_file_comes_before_the_files_secret() {
        let injected = |name: &str| (name == "AZURE_FEDERATED_TOKEN_FILE").then(|| "/token".to_owned());
        let credential = read(&AzureSpec::default(), file(json!({})).as_bytes(), injected).unwrap().access.credential;
        assert!(
            matches!(credential, Credential::Application { client_auth: ClientAuth::TokenFile(path), .. } if path == "/token")
        );
    }

    #[test]
    fn each_error_names_its_key() {
        for (key, value) in [
            ("cloud", json!("Mars")),
            ("resourceGroup", json!("../g")),
            ("vnetName", json!(null)),
            ("loadBalancerSku", json!("basic")),
            ("aadClientSecret", json!(5)),
            ("tags", json!("no-value")),
            ("networkResourceSubscriptionID", json!("../s")),
            ("networkResourceTenantID", json!("another")),
        ] {
            assert!(parsed(file(json!({key: value}))).err().unwrap().to_string().contains(key), "{key}");
        }
        let spec = AzureSpec { authority_host: Some("http://login.example".into()), ..AzureSpec::default() };
        assert!(read(&spec, file(json!({})).as_bytes(), |_| None).err().unwrap().to_string().contains("authorityHost"));
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn no_damage_to_the_file_makes_a_message_quote_the_secret(at in 0usize..200, cut in 0usize..4, put in "[\"{}:,*&! \n]{0,3}") {
            let mut text = file(json!({}));
            let at = at.min(text.len() - cut);
            text.replace_range(at..at + cut, &put);
            prop_assert!(!parsed(text).is_err_and(|error| error.to_string().contains("cr3t")));
        }
    }
}
