// swift-tools-version:5.7
// Add this folder to an app as a local package. The code is linked statically, and the weights are a resource.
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
            path: "swift/@Name@",
            resources: [.copy("../../@name@.weights")],
            linkerSettings: [.unsafeFlags(["-Xlinker", Context.packageDirectory + "/lib@name@.a"])]
        ),
    ]
)
