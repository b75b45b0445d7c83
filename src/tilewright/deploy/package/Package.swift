// swift-tools-version:5.7
// Add this folder to an app as a local package. It links the static library and bundles the weights.
import PackageDescription

let package = Package(
    name: "@Name@",
    platforms: [.macOS(.v11)],
    products: [.library(name: "@Name@", targets: ["@Name@"])],
    targets: [
        .systemLibrary(name: "C@Name@", path: "swift/C@Name@"),
        .target(
            name: "@Name@",
            dependencies: ["C@Name@"],
            path: ".",  // since a resource must lie inside its target
            exclude: [@others@],
            sources: ["swift/@Name@"],
            resources: [.copy("@name@.weights")],
            linkerSettings: [.unsafeFlags(["-Xlinker", Context.packageDirectory + "/lib@name@.a"])]
        ),
    ]
)
