//! The stock `azure.json`. Pure. No message quotes a credential, and nothing here has `Debug`.

use std::collections::BTreeMap;

use serde_json::Value;

use super::{resource::is_name, settings::tags};
use crate::{api::cloud_provider::AzureSpec, cluster::http::Origin, manifest};

/// Name, Resource Manager and sign-in host.
const CLOUDS: [(&str, &str, &str); 3] = [
    ("AzurePublicCloud", "https://management.azure.com", "https://login.microsoftonline.com"),
    ("AzureChinaCloud", "https://management.chinacloudapi.cn", "https://login.chinacloudapi.cn"),
    ("AzureUSGovernmentCloud", "https://management.usgovcloudapi.net", "https://login.microsoftonline.us"),
];
const INSTANCE_METADATA: &str = "http://169.254.169.254";

pub struct Config {
    pub access: Access,
    pub site: Site,
}

pub struct Access {
    pub resource_manager: String,
    pub credential: Credential,
}

pub enum Credential {
    Application {
        authority: String,
        tenant: String,
        client: String,
        proof: Proof,
    },
    /// `identity` is a client id or a resource id. Absent: the machine's own.
    Managed {
        endpoint: String,
        identity: Option<String>,
    },
}

pub enum Proof {
    Secret(String),
    TokenFile(String),
}

/// Where things go.
#[derive(Clone, Default)]
pub struct Site {
    pub subscription: String,
    pub location: String,
    pub group: String,
    pub balancer_group: String,
    /// Group and name.
    pub network: (String, String),
    pub subnet: Option<String>,
    /// Group and name.
    pub security_group: Option<(String, String)>,
    pub tags: BTreeMap<String, String>,
}

/// The file's keys, in lower case: the stock provider's docs spell them in several ways.
struct File(BTreeMap<String, Value>);

impl File {
    fn text(&self, key: &str) -> Result<Option<String>, String> {
        match self.0.get(&key.to_lowercase()) {
            None | Some(Value::Null) => Ok(None),
            Some(Value::String(text)) => Ok(Some(text.trim().to_owned()).filter(|text| !text.is_empty())),
            Some(_) => Err(format!("{key} must be text; put it in quotes")),
        }
    }

    fn name(&self, key: &str) -> Result<Option<String>, String> {
        match self.text(key)? {
            Some(name) if !is_name(&name) => Err(format!("{key} must be a plain Azure name, not a path or a URL")),
            name => Ok(name),
        }
    }

    fn required(&self, key: &str) -> Result<String, String> {
        self.name(key)?.ok_or_else(|| format!("{key} is missing; add it"))
    }

    fn is_on(&self, key: &str) -> Result<bool, String> {
        let value = self.0.get(&key.to_lowercase()).filter(|value| !value.is_null());
        let switch = |value: &Value| value.as_bool().or_else(|| value.as_str()?.to_lowercase().parse().ok());
        value.map_or(Some(false), switch).ok_or_else(|| format!("{key} must be true or false"))
    }
}

pub fn read(spec: &AzureSpec, bytes: &[u8], environment: impl Fn(&str) -> Option<String>) -> Result<Config, String> {
    let in_file = |why: String| format!("azure.json in the Secret {}: {why}", spec.config_secret);
    let keys = manifest::settings(bytes).map_err(in_file)?;
    let file = File(keys.into_iter().map(|(key, value)| (key.to_lowercase(), value)).collect());
    let environment = |name: &str| environment(name).filter(|value| !value.is_empty());

    let named = file.text("cloud").map_err(in_file)?.unwrap_or_else(|| CLOUDS[0].0.into());
    let is_named =
        |name: &str| [name, name.trim_end_matches("Cloud")].iter().any(|name| name.eq_ignore_ascii_case(&named));
    let cloud = CLOUDS.iter().find(|(name, ..)| is_named(name));
    let endpoint = |field: &str, given: Option<String>, stock: Option<&str>| {
        let unknown = || {
            in_file(format!(
                "cloud must be one of {}, unless spec.azure.{field} is set",
                CLOUDS.map(|cloud| cloud.0).join(", ")
            ))
        };
        checked(field, &given.or(stock.map(Into::into)).ok_or_else(unknown)?)
    };
    let resource_manager =
        endpoint("resourceManagerEndpoint", spec.resource_manager_endpoint.clone(), cloud.map(|cloud| cloud.1))?;
    let site = site(&file).map_err(in_file)?;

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
    Ok(Config { access: Access { resource_manager, credential }, site })
}

fn checked(field: &str, url: &str) -> Result<String, String> {
    match Origin::of(url) {
        Some(origin) if origin.is_private() && !url.contains(['?', '#']) => Ok(url.trim_end_matches('/').into()),
        _ => Err(format!("spec.azure.{field} must be an https URL with no query; plain http is for loopback only")),
    }
}

fn token_file(file: &File, environment: &impl Fn(&str) -> Option<String>) -> Result<Option<String>, String> {
    match environment("AZURE_FEDERATED_TOKEN_FILE") {
        None if file.is_on("useFederatedWorkloadIdentityExtension")? => {
            let missing = "workload identity needs aadFederatedTokenFile, or AZURE_FEDERATED_TOKEN_FILE on the pod";
            file.text("aadFederatedTokenFile")?.map(Some).ok_or(missing.into())
        }
        injected => Ok(injected),
    }
}

fn application(
    file: &File,
    authority: String,
    token_file: Option<String>,
    environment: &impl Fn(&str) -> Option<String>,
) -> Result<Credential, String> {
    let secret = environment("AZURE_CLIENT_SECRET").or(file.text("aadClientSecret")?);
    let proof = token_file.map(Proof::TokenFile).or(secret.map(Proof::Secret)).ok_or(
        "it has no way to sign in; set aadClientSecret, useFederatedWorkloadIdentityExtension or \
         useManagedIdentityExtension (certificates are not supported)",
    )?;
    let either = |variable, key| environment(variable).map_or_else(|| file.required(key), Ok);
    let (tenant, client) = (either("AZURE_TENANT_ID", "tenantId")?, either("AZURE_CLIENT_ID", "aadClientId")?);
    Ok(Credential::Application { authority, tenant, client, proof })
}

fn site(file: &File) -> Result<Site, String> {
    if file.text("loadBalancerSku")?.is_some_and(|sku| !sku.eq_ignore_ascii_case("standard")) {
        return Err("loadBalancerSku must be standard, or absent".into());
    }
    let (subscription, group) = (file.required("subscriptionId")?, file.required("resourceGroup")?);
    let group_of = |key| file.name(key).map(|named| named.unwrap_or_else(|| group.clone()));
    let location = file.text("location")?.ok_or("location is missing; add it")?;
    let mut all_tags = tags(&file.text("tags")?.unwrap_or_default()).map_err(|why| format!("tags: {why}"))?;
    let mapped = file.0.get("tagsmap").and_then(Value::as_object).into_iter().flatten();
    all_tags
        .extend(mapped.map(|(key, value)| (key.clone(), value.as_str().map_or_else(|| value.to_string(), Into::into))));
    all_tags.retain(|key, _| !super::names::is_reserved_tag(key));
    let security_group = group_of("securityGroupResourceGroup")?;
    Ok(Site {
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

    fn parsed(bytes: impl AsRef<[u8]>) -> Result<Config, String> {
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
            let site = parsed(bytes).map(|config| config.site).unwrap();
            assert_eq!((site.location.as_str(), site.network), ("westeurope", ("g".into(), "v".into())));
        }
    }

    #[test]
    fn sovereign_clouds_have_their_own_hosts() {
        let Access { resource_manager, credential } = parsed(file(json!({"cloud": "AZURECHINACLOUD"}))).unwrap().access;
        assert_eq!(resource_manager, "https://management.chinacloudapi.cn");
        assert!(
            matches!(credential, Credential::Application { authority, .. } if authority == "https://login.chinacloudapi.cn")
        );
    }

    #[test]
    fn the_metadata_service_is_never_a_fallback() {
        let refusal = parsed(file(json!({"aadClientSecret": ""}))).err().unwrap();
        assert!(refusal.contains("no way to sign in"), "{refusal}");
    }

    #[test]
    fn the_injected_token_file_comes_before_the_files_secret() {
        let injected = |name: &str| (name == "AZURE_FEDERATED_TOKEN_FILE").then(|| "/token".to_owned());
        let credential = read(&AzureSpec::default(), file(json!({})).as_bytes(), injected).unwrap().access.credential;
        assert!(
            matches!(credential, Credential::Application { proof: Proof::TokenFile(path), .. } if path == "/token")
        );
    }

    #[test]
    fn each_fault_names_its_key() {
        for (key, value) in [
            ("cloud", json!("Mars")),
            ("resourceGroup", json!("../g")),
            ("vnetName", json!(null)),
            ("loadBalancerSku", json!("basic")),
            ("aadClientSecret", json!(5)),
            ("tags", json!("no-value")),
        ] {
            assert!(parsed(file(json!({key: value}))).err().unwrap().contains(key), "{key}");
        }
        let spec = AzureSpec { authority_host: Some("http://login.example".into()), ..AzureSpec::default() };
        assert!(read(&spec, file(json!({})).as_bytes(), |_| None).err().unwrap().contains("authorityHost"));
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn no_damage_to_the_file_makes_a_message_quote_the_secret(at in 0usize..200, cut in 0usize..4, put in "[\"{}:,*&! \n]{0,3}") {
            let mut text = file(json!({}));
            let at = at.min(text.len() - cut);
            text.replace_range(at..at + cut, &put);
            prop_assert!(!parsed(text).err().unwrap_or_default().contains("cr3t"));
        }
    }
}
