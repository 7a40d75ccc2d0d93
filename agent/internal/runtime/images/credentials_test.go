package images

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"

	v1 "k8s.io/api/core/v1"
)

func TestAnUnrelatedFileHidesNoLogin(t *testing.T) {
	root, home := t.TempDir(), t.TempDir()
	t.Chdir(home)
	for path, text := range map[string]string{
		root + "/config.json":         "not JSON",
		home + "/config.json":         `{"theme": "dark"}`,
		home + "/.docker/config.json": `{"auths": {"a.example": {"username": "ann", "password": "right"}}}`,
		home + "/.dockercfg":          `{"a.example": {"username": "ann", "password": "old"}}`,
	} {
		if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o700), os.WriteFile(path, []byte(text), 0o600)); err != nil {
			t.Fatal(err)
		}
	}
	logins, err := (&Credentials{Files: DockerConfigFiles(root, home)}).For(t.Context(), &v1.Pod{}, "a.example/app")
	if err != nil || len(logins) != 1 || logins[0].GetPassword() != "right" {
		t.Errorf("got %v, %v", logins, err)
	}
}

func TestAFailedPullNamesTheProviderButQuotesNoneOfItsOutput(t *testing.T) {
	const secret = "hunter2-hunter2-hunter2"
	dir := t.TempDir()
	config := fmt.Sprintf(`{kind: CredentialProviderConfig, providers: [{name: helper, apiVersion: credentialprovider.kubelet.k8s.io/v1,
	  defaultCacheDuration: 1h, matchImages: [docker.io], env: [{name: KEY, value: %s}]}]}`, secret)
	const program = "#!/bin/sh\necho stdout-login; set -x; PASSWORD=fetched-login; echo \"$KEY\" >&2; exit 3"
	if err := errors.Join(os.WriteFile(dir+"/c.yaml", []byte(config), 0o600), os.WriteFile(dir+"/helper", []byte(program), 0o700)); err != nil {
		t.Fatal(err)
	}
	providers, err := LoadProviders(dir, dir, Accounts{})
	if err != nil {
		t.Fatal(err)
	}
	synctest.Test(t, func(t *testing.T) {
		m, _ := newManager(Options{})
		m.Credentials.Providers = providers
		_, err := m.Ensure(t.Context(), request("a", "private"))
		text := fmt.Sprint(err)
		for part, wanted := range map[string]bool{
			"401 Unauthorized": true, "credential provider helper failed: exit status 3": true, "run it by hand": true,
			secret: false, "stdout-login": false, "fetched-login": false,
		} {
			if strings.Contains(text, part) != wanted {
				t.Errorf("holds %q: %t, in %q", part, !wanted, text)
			}
		}
	})
}
