//go:build cluster

package cluster

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"strings"
	"testing"
	"time"

	certificates "k8s.io/api/certificates/v1beta1"

	"deckhand/test/lab"
)

// sign returns a certificate that lasts for two hours. With no public key, it is an authority's own.
func sign(t *testing.T, name string, public []byte, from time.Time) string {
	issuer := ed25519.NewKeyFromSeed(make([]byte, ed25519.SeedSize))
	subject := issuer.Public()
	if public != nil {
		var err error
		subject, err = x509.ParsePKIXPublicKey(public)
		check(t, err)
	}
	template := &x509.Certificate{Subject: pkix.Name{CommonName: name}, NotBefore: from, NotAfter: from.Add(2 * time.Hour), IsCA: public == nil, BasicConstraintsValid: true}
	der, err := x509.CreateCertificate(rand.Reader, template, template, subject, issuer)
	check(t, err)
	return string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}))
}

func projectingPod(name, sources, podFields string) string {
	return boundPod(name, "volumeMounts: [{name: v, mountPath: /v}]", "volumes: [{name: v, projected: {sources: ["+sources+"]}}], "+podFields)
}

func trustBundles(t *testing.T, l *lab.Lab) {
	first, second := sign(t, "first", nil, time.Now()), sign(t, "second", nil, time.Now())
	bundle := func(name, signer, live, text string) {
		l.Apply(fmt.Sprintf(`{apiVersion: certificates.k8s.io/v1beta1, kind: ClusterTrustBundle, metadata: {name: %q, labels: {live: %q}},
  spec: {signerName: %q, trustBundle: %q}}`, name, live, signer, text))
	}
	bundle("lab.test:s:a", "lab.test/s", "yes", first)
	bundle("lab.test:s:b", "lab.test/s", "no", first+second)
	bundle("lab.test:other:a", "lab.test/other", "yes", second)
	l.Apply(projectingPod("trusting", `{clusterTrustBundle: {name: plain, path: named}}, {clusterTrustBundle: {name: absent, optional: true, path: absent}},
  {clusterTrustBundle: {signerName: lab.test/s, labelSelector: {matchLabels: {live: "yes"}}, path: signed}}`, ""))
	l.Until("the cause of the wait", func() bool {
		return strings.Contains(l.Kubectl("get", "pod", "trusting", "--output=yaml"), `ClusterTrustBundle "plain" does not exist`)
	})
	bundle("plain", "", "", second)
	pod := l.Ready("trusting")
	if got := l.Exec(pod, "cat /v/named /v/absent /v/signed"); got != strings.TrimSpace(second+first) {
		t.Errorf("the pod reads\n%s", got)
	}
	bundle("lab.test:s:b", "lab.test/s", "yes", first+second)
	l.Until("both anchors, once each", func() bool { return l.Exec(pod, "grep -c BEGIN /v/signed") == "2" })
}

func requestedKey(t *testing.T, spec certificates.PodCertificateRequestSpec) []byte {
	if len(spec.StubPKCS10Request) == 0 {
		return spec.PKIXPublicKey //nolint:staticcheck // 1.34 has no other.
	}
	request, err := x509.ParseCertificateRequest(spec.StubPKCS10Request)
	check(t, err)
	return request.RawSubjectPublicKeyInfo
}

// signRequests acts as the signer until it has issued a number of certificates.
func signRequests(t *testing.T, l *lab.Lab, count int) {
	l.Until(fmt.Sprint(count, " certificate requests"), func() bool {
		var list certificates.PodCertificateRequestList
		check(t, json.Unmarshal([]byte(l.Kubectl("get", "podcertificaterequests", "--output=json")), &list))
		for _, request := range list.Items {
			if len(request.Status.Conditions) > 0 {
				continue
			}
			now := time.Now().Truncate(time.Second)
			at := func(after time.Duration) string { return now.Add(after).UTC().Format(time.RFC3339) }
			l.Kubectl("patch", "podcertificaterequest", request.Name, "--subresource=status", "--type=merge", "--patch="+fmt.Sprintf(`{"status": {
				"certificateChain": %q, "notBefore": %q, "beginRefreshAt": %q, "notAfter": %q,
				"conditions": [{"type": "Issued", "status": "True", "reason": "Signed", "message": "", "lastTransitionTime": %[2]q}]}}`,
				sign(t, request.Spec.PodName, requestedKey(t, request.Spec), now), at(0), at(time.Hour), at(2*time.Hour)))
			count--
		}
		return count == 0
	})
}

func podCertificates(t *testing.T, l *lab.Lab) {
	l.Kubectl("create", "configmap", "beside", "--from-literal=note=old")
	l.Apply(projectingPod("certified", `{configMap: {name: beside}},
  {podCertificate: {signerName: lab.test/s, keyType: ED25519, credentialBundlePath: a}},
  {podCertificate: {signerName: lab.test/s, keyType: RSA3072, credentialBundlePath: b}},
  {podCertificate: {signerName: lab.test/s, keyType: ECDSAP384, keyPath: key, certificateChainPath: chain}}`, "securityContext: {runAsUser: 7}"))
	signRequests(t, l, 3)
	pod := l.Ready("certified")
	for _, files := range []string{"/v/a", "/v/b", "/v/key /v/chain"} {
		text := []byte(l.Exec(pod, "cat "+files))
		if pair, err := tls.X509KeyPair(text, text); err != nil || pair.Leaf.Subject.CommonName != "certified" || !strings.HasPrefix(string(text), "-----BEGIN PRIVATE KEY") {
			t.Errorf("%s is not the pod's key and then its certificate: %v", files, err)
		}
	}
	if got := l.Exec(pod, "stat -Lc '%a %u' /v/key"); got != "600 7" {
		t.Errorf("the key's mode and owner are %s", got)
	}

	// A restarted agent asks anew, and the volume stays whole and current meanwhile.
	old := l.Exec(pod, "cat /v/a")
	l.Agent.Kill()
	l.Kubectl("patch", "configmap", "beside", `--patch={"data": {"note": "new"}}`)
	l.Agent.Start()
	l.Until("the edit beside the old certificate", func() bool { return l.Exec(pod, "cat /v/a /v/note") == old+"\nnew" })
	signRequests(t, l, 3)
	l.Until("a new certificate", func() bool { return l.Exec(pod, "cat /v/a") != old })
}
